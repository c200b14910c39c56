convrec:
  about: Demonstrations, SFT, then Rank-GRPO with the exp_inf reward
grpo:
  about: The same SFT, then plain GRPO on the whole list's DCG
  set: &grpo {credit: list, ratio: token, average: sequence, clip_low: 0.2, clip_high: 0.26, length_penalty: 0, stop_bonus: 0}
grpo-length:
  about: The same SFT, then plain GRPO with Rank-GRPO's length shaping
  set: {credit: list, ratio: token, average: sequence, clip_low: 0.2, clip_high: 0.26}
gspo:
  about: The same SFT, then GSPO, which differs from GRPO only with several updates per rollout
  set: &gspo
    {credit: list, ratio: sequence, average: sequence, clip_low: 3.0e-4, clip_high: 4.0e-4, length_penalty: 0, stop_bonus: 0}
log-decay:
  about: Rank-GRPO whose reward is the DCG from each rank on
  set: {reward: log_decay}
exp-decay:
  about: Rank-GRPO with later hits halved at each rank
  set: {reward: exp_decay}
off-policy:
  about: Rank-GRPO with two updates per rollout
  set: {updates_per_rollout: 2}
grpo-off-policy:
  about: Plain GRPO with two updates per rollout
  set: {<<: *grpo, updates_per_rollout: 2}
gspo-off-policy:
  about: GSPO with two updates per rollout
  set: {<<: *gspo, updates_per_rollout: 2}
dpo:
  about: The same SFT, then DPO on the best and the worst of each dialogue's sampled lists
  set: {last_stage: dpo}
token-average:
  about: Rank-GRPO averaged over tokens, as the authors' code is, so that long titles weigh more
  set: {average: token}
no-length:
  about: Rank-GRPO without length shaping
  set: {length_penalty: 0, stop_bonus: 0}
sft-only:
  about: Demonstrations and SFT, with no RL
  set: {steps: 0}
no-sft:
  about: Rank-GRPO straight from the starting model
  set: {sft: {steps: 0}}
zero-shot:
  about: The starting model, only evaluated
  set: {steps: 0, sft: {steps: 0}}
no-remap:
  about: Demonstrations from the teacher's exact matches, without embeddings
  set: {demonstrations: {remap: false, use_given: false}}
no-remap-reflect:
  about: Demonstrations from the teacher's exact matches, with Adjust alone
  set: {demonstrations: {remap: false, reflect: false, use_given: false}}
no-reflect:
  about: Demonstrations without the teacher's ratings
  set: {demonstrations: {reflect: false, use_given: false}}
no-adjust:
  about: Demonstrations without the fit to the training targets
  set: {demonstrations: {adjust: false, use_given: false}}
