# "paper" marks a value reported for the paper, and "ours" one that we could not find.
extends: paper
model: Qwen/Qwen3-1.7B  # paper
chat_template_kwargs: {enable_thinking: false}  # ours: a thinking block seldom ends within 3,072 tokens
