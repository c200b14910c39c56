about: >-
  Qwen2.5-0.5B-Instruct on the Reddit-v2 test set, one update per rollout unless off-policy, from the paper's tables. The function
  behind them was not released; the one that was filters lists before cutting them, so they stand beside our
  filtered metrics.
variants:
  convrec: {filtered_recall@5: 9.46, filtered_ndcg@5: 7.44, filtered_recall@20: 20.47, filtered_ndcg@20: 10.79}
  grpo: {filtered_recall@5: 8.34, filtered_ndcg@5: 6.51, filtered_recall@20: 18.03, filtered_ndcg@20: 9.45}
  log-decay: {filtered_recall@20: 19.46, filtered_ndcg@20: 10.17}
  off-policy: {filtered_recall@20: 18.99, filtered_ndcg@20: 10.25}
  grpo-off-policy: {filtered_recall@20: 15.38, filtered_ndcg@20: 8.52}
  gspo-off-policy: {filtered_recall@20: 16.41, filtered_ndcg@20: 8.96}
  dpo: {filtered_recall@20: 14.73, filtered_ndcg@20: 7.97}
  sft-only: {filtered_recall@5: 6.42, filtered_ndcg@5: 5.02, filtered_recall@20: 13.08, filtered_ndcg@20: 7.04}
  no-sft: {filtered_recall@20: 6.18, filtered_ndcg@20: 4.31}
  zero-shot: {filtered_recall@20: 0.21, filtered_ndcg@20: 0.21}
# The paper's other models, as Recall@20 / NDCG@20 in percent:
#               Llama-3.2-1B    Llama-3.2-3B
#   zero-shot    2.63 /  1.76    9.61 /  5.80
#   sft-only    14.98 /  8.19   15.41 /  8.42
#   grpo        20.37 / 10.97   21.86 / 11.70
#   log-decay   21.59 / 11.34   23.02 / 12.39
#   convrec     21.65 / 11.53   23.68 / 12.83
