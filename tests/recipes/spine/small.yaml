# model: llama
preset: tiny
answer_format: any  # A random model writes no box, but it does write digits.
trust_truncated: true
steps: 3
problems: 2
votes: 6
group_size: 4
kl_weight: 0.01
learning_rate: 1.0e-3
max_new_tokens: 16
eval_votes: 2
eval: {limit: 4}
