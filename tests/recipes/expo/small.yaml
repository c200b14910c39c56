# model: llama
preset: tiny
steps: 2
problems: 3
group_size: 2
max_new_tokens: 6
truncated_explanations: trim
eval: {limit: 4, samples: 2}
