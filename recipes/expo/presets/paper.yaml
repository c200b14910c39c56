# "paper" marks a value reported for the paper, and "ours" one that it leaves open.
# For the paper's other experiments, add:
#   Level 5 alone        --variant level5 (about 720 steps; the paper's batch size is unknown)
#   DPO on GSM8K         --variant dpo-offline --data openai/gsm8k@train --eval-data openai/gsm8k@test
#   The sweep of β       --set explanation_weight=0.5, or --variant annealed (the linear schedule is ours)
#   Other models         --model NAME, with --set lora_rank=32 from 7B
#   Untrained pass@64    --steps 0 --set eval.samples=64
model: Qwen/Qwen2.5-3B-Instruct  # paper
data: DigitalLearningGmbH/MATH-lighteval@train  # paper: MATH; this copy of it is our choice
eval_data: DigitalLearningGmbH/MATH-lighteval@test  # paper
bad_rows: skip  # ours: a row that is over-long or has no readable answer is named and left out
explanation_weight: 0.04  # paper
average: sequence  # paper: 1/G over samples, 1/|o| within each
kl_weight: 0  # paper: the objective has no KL term
epochs: 1  # paper, for its ablations
problems: 16  # ours
group_size: 8  # ours
learning_rate: 3.0e-6  # ours
max_prompt_tokens: 2048  # ours
max_new_tokens: 1024  # ours
answer_format: boxed  # ours
pack_tokens: 8192  # ours
sample_rows: 256  # ours
dpo: {beta: 0.1, learning_rate: 5.0e-7}  # ours
eval:
  samples: 4  # paper: pass@4
  temperature: 0.7  # paper
trl: {lr_scheduler_type: cosine, gradient_checkpointing: true, vllm_enable_sleep_mode: true}  # ours
truncation_penalty: 0  # paper: it names none
by_checker:
  choice:
    choice_prompt: "{question}\n\n{choices}\n\nReason step by step, and end with the letter of your choice in \\boxed{}."  # ours
