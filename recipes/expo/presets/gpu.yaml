# One GPU: LoRA and colocated vLLM. Every value is our choice, and none has been tuned.
model: Qwen/Qwen2.5-1.5B-Instruct
data: DigitalLearningGmbH/MATH-lighteval@train
eval_data: HuggingFaceH4/MATH-500@test
own_data: {bad_rows: skip, answer_format: boxed}
steps: 300
problems: 16
group_size: 8
learning_rate: 2.0e-5
lora_rank: 32
max_prompt_tokens: 2048
max_new_tokens: 1024
pack_tokens: 8192
sample_rows: 256
dpo: {learning_rate: 5.0e-6}
eval: {samples: 4, temperature: 0.7}
trl: {gradient_checkpointing: true, vllm_enable_sleep_mode: true, warmup_steps: 10}
by_checker:
  choice:
    choice_prompt: "{question}\n\n{choices}\n\nReason step by step, and end with the letter of your choice in \\boxed{}."
