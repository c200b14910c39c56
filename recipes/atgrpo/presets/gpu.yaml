# One 24 GB GPU: LoRA and colocated vLLM on 10×10 Plan-Path. Every value is our choice, and none has been tuned.
model: Qwen/Qwen3-1.7B
chat_template_kwargs: {enable_thinking: false}
data: builtin:hard/train
eval_data: builtin:hard/test
game: {scores: route, search: true}
shared_outcome: true
steps: 200
problems: 16
group_size: 4
learning_rate: 2.0e-5
lora_rank: 16
max_prompt_tokens: 2048
max_new_tokens: 1024
pack_tokens: 8192
sample_rows: 256
eval: {limit: 200}
trl: {gradient_checkpointing: true, vllm_enable_sleep_mode: true, warmup_steps: 10}
