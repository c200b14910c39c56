# model: llama
preset: tiny
steps: 2
problems: 2
group_size: 16  # A random model seldom writes a move.
turns: 2
max_new_tokens: 1
max_prompt_tokens: 128
history_bytes: 64
instances: {train: 16, validation: 4, test: 4}
