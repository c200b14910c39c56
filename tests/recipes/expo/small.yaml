# model: llama
preset: tiny
steps: 2
learning_rate: 5.0e-4
problems: 3
group_size: 2
max_new_tokens: 6
truncated_explanations: trim
eval: {limit: 4, samples: 2}
