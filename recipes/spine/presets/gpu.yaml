# One GPU: LoRA and colocated vLLM. Every value is our choice, and none has been tuned.
model: Qwen/Qwen2.5-1.5B-Instruct
data: HuggingFaceH4/MATH-500@test
steps: 150
problems: 8
votes: 32
group_size: 16
learning_rate: 1.0e-5
lora_rank: 32
temperature: 0.7
top_p: 0.95
max_prompt_tokens: 2048
max_new_tokens: 1024
pack_tokens: 8192
sample_rows: 256
eval_votes: 16
trl: {gradient_checkpointing: true, vllm_enable_sleep_mode: true, warmup_steps: 10}
sft: {learning_rate: 1.0e-4, lora_rank: 32}
own_data: {answer_format: boxed}
by_checker:
  choice:
    choice_prompt: "{question}\n\n{choices}\n\nReason step by step, and end with the letter of your choice in \\boxed{}."
