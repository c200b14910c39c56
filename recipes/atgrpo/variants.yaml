atgrpo:
  about: AT-GRPO with one model shared by all roles
grpo:
  about: The same team, with whole episodes compared by their returns
  set: {sampling: trajectory}
adapters:
  about: AT-GRPO with a LoRA adapter for each role on one base
  set: {policies: per-role, lora_rank: 16}
models:
  about: AT-GRPO with a full model for each role
  set: {policies: per-role, lora_rank: 0}
single:
  about: The answering role alone, untrained
  set: {team: false, steps: 0}
single-grpo:
  about: The answering role alone, trained with plain GRPO
  set: {team: false, sampling: trajectory}
untrained:
  about: The team, untrained
  set: {steps: 0}
parallel:
  about: Groups by agent and turn over separate episodes, so that a group's prompts differ
  set: {sampling: parallel}
outcome:
  about: Success and valid actions as the only rewards
  set: {rewards: outcome}
first:
  about: The tree goes on from the first candidate instead of the best
  set: {continuation: first}
