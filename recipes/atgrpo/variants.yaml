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
single-turns:
  about: One agent with plain GRPO and the team's number of turns, in which it revises its own answer
  set: {team: false, sampling: trajectory, solo_revises: true}
apart:
  about: Each role trained alone with plain GRPO, and then joined in a team
  set: {apart: true, policies: per-role, sampling: trajectory}
team-3:
  about: AT-GRPO on two agents and a judge
  set: {agents: 3}
team-5:
  about: AT-GRPO on four agents and a judge
  set: {agents: 5}
team-7:
  about: AT-GRPO on six agents and a judge
  set: {agents: 7}
