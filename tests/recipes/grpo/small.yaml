# model: llama
preset: tiny
answer_format: any  # A random model writes no box, but it does write digits.
steps: 2
problems: 4
group_size: 12
kl_weight: 0.01
max_new_tokens: 12
eval: {limit: 4, samples: 2}
