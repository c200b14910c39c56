about: >-
  Qwen2.5-VL-7B-Instruct on ClevrPolicy-T at depth 6, from the paper's tables; pretrain-sft is from a secondary
  source. The paper's scenes are CLEVR's and its trees and traces are not ours, so these are no exact targets.
  Referral is its 0-10 rating times ten.
variants:
  trimpi: {accuracy: 65.85, override_accuracy: 48.70, referral: 56.0}
  trimpi-dapo: {accuracy: 77.80, override_accuracy: 59.40, referral: 62.6}
  grpo: {accuracy: 47.05, override_accuracy: 30.80, referral: 50.4}
  dapo: {accuracy: 67.60, override_accuracy: 41.60, referral: 57.0}
  no-policy-rollout: {accuracy: 55.90}
  in-context: {accuracy: 13.15, override_accuracy: 13.15}
  direct-sft: {accuracy: 15.15, override_accuracy: 5.40}
  reasoning-sft: {accuracy: 17.80, override_accuracy: 16.40, referral: 35.4}
  pretrain-sft: {accuracy: 22.75}
# The paper's accuracy on its other two datasets, in percent. † is from a secondary source.
#                       ClevrPolicy-M  GTAPolicy
#   in-context           5.65          21.51
#   direct-sft          14.55          40.75†
#   reasoning-sft       14.30          54.50†
#   pretrain-sft        27.05†         65.47†
#   grpo                64.50
#   dapo                74.40          72.43†
#   no-policy-rollout   80.80          79.33†
#   trimpi              84.70          81.06†
#   trimpi-dapo         85.00          76.01†
# It reports that dropping the policy saves up to 93.9% of prompt tokens, and 85.7% of prefill time.
