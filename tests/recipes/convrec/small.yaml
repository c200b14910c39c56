# model: llama
preset: tiny
list_length: 3
demonstrations: {limit: 16, candidates: 6, adjust_iterations: 5}
# Enough SFT that a random model writes several lines, so that length shaping gives a gradient.
sft: {steps: 2, batch_size: 4, learning_rate: 1.0e-2}
steps: 2
problems: 2
group_size: 4
max_new_tokens: 24
eval: {limit: 8}
