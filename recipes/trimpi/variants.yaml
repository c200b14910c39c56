trimpi:
  about: Masked pretraining, reasoning SFT, then PolicyRollout on GRPO
trimpi-dapo:
  about: The same, with PolicyRollout on DAPO
  set: {clip_high: 0.28, kl_weight: 0, average: token, dynamic_sampling: 20}
grpo:
  about: Reasoning SFT, then plain GRPO
  set: {pretrain: {steps: 0}, policy_rollout: false}
dapo:
  about: Reasoning SFT, then DAPO
  set: {pretrain: {steps: 0}, policy_rollout: false, clip_high: 0.28, kl_weight: 0, average: token, dynamic_sampling: 20}
no-pretrain:
  about: Reasoning SFT, then PolicyRollout on GRPO
  set: {pretrain: {steps: 0}}
no-policy-rollout:
  about: Masked pretraining, reasoning SFT, then plain GRPO
  set: {policy_rollout: false}
distill:
  about: The same stages, with distillation from the model that reads the policy in place of PolicyRollout
  set: {policy_rollout: false, distill: {context: "builtin:policy"}}
in-context:
  about: No training; the policy stays in the prompt
  set: {pretrain: {steps: 0}, sft: {steps: 0}, steps: 0, checks: {with_policy: true}}
direct-sft:
  about: SFT on the answers of all rows, without reasoning
  set: {pretrain: {steps: 0}, sft: {steps: null, epochs: 2}, steps: 0, reasoning: false, traces: {rows: null}}
reasoning-sft:
  about: Reasoning SFT alone
  set: {pretrain: {steps: 0}, steps: 0}
pretrain-sft:
  about: Masked pretraining and reasoning SFT, without RL
  set: {steps: 0}
long-sft:
  about: Reasoning SFT for three epochs, with a trace for every row
  set: {pretrain: {steps: 0}, sft: {steps: null, epochs: 3}, steps: 0, traces: {rows: null}}
traces-then-answers:
  about: Reasoning SFT, then SFT on the answers of the other rows, in place of RL
  set: {pretrain: {steps: 0}, last_stage: answers}
traced-rows:
  about: The method, with RL on the traced rows only
  set: {traces: {rl_only_on_traced: true}}
