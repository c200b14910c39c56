expo:
  about: ExP-GRPO, with a fresh explanation of every question in every rollout
grpo:
  about: Plain GRPO
  set: {explanation_weight: 0}
answer-only:
  about: The control, with the same supervised term on the answer alone
  set: {targets: answer}
expert:
  about: GRPO with the data's worked solutions in place of explanations
  set: {targets: expert}
all-wrong:
  about: Explanations only for groups with no correct sample
  set: {all_wrong_only: true}
level5:
  about: ExP-GRPO trained on level 5 alone, for five epochs where the preset counts epochs
  set: {levels: [5], epochs: 5}
annealed:
  about: The explanation weight falls linearly to zero
  set: {anneal: true}
once:
  about: Explanations written once, by the starting model
  set: {refresh_every: 0}
dpo-offline:
  about: ExP-DPO on pairs from the starting model
  set: {algorithm: dpo}
dpo-online:
  about: ExP-DPO in rounds, each on new pairs from the updated model
  set: {algorithm: dpo, dpo: {online: true}}
dpo-offline-expert:
  about: Offline DPO with worked solutions as the chosen text
  set: {algorithm: dpo, targets: expert}
dpo-online-expert:
  about: Online DPO with worked solutions as the chosen text
  set: {algorithm: dpo, targets: expert, dpo: {online: true}}
