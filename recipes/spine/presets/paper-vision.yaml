# "paper" marks a value reported for the paper, and "ours" one that we could not find.
extends: paper
model: Qwen/Qwen2.5-VL-3B-Instruct  # paper
data: MathLLMs/MathVision@test  # paper: MathVision; this copy of it is our choice
max_new_tokens: 2048  # paper, inferred from a reimplementation
max_prompt_tokens: 4096  # ours
image_size: 1024  # ours
epochs: 2  # ours
