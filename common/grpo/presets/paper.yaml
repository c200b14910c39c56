# The settings of DeepSeekMath. "paper" marks a value reported for it, and "ours" one that we chose.
model: deepseek-ai/deepseek-math-7b-instruct  # paper
data: [openai/gsm8k@train, DigitalLearningGmbH/MATH-lighteval@train]  # ours: the paper's 144K questions are not public
eval_data: openai/gsm8k@test  # paper, among others
bad_rows: skip  # ours
group_size: 64  # paper
problems: 16  # paper: 1,024 samples per step
learning_rate: 1.0e-6  # paper
kl_weight: 0.04  # paper
average: sequence  # paper
max_new_tokens: 1024  # paper
answer_format: marked  # ours
truncation_penalty: 0  # paper: it names none
epochs: 1  # ours. The paper's reward is a learned model, and ours is the checker.
pack_tokens: 8192  # ours
sample_rows: 256  # ours
trl: {gradient_checkpointing: true, vllm_enable_sleep_mode: true}  # ours
by_checker:
  choice:
    choice_prompt: "{question}\n\n{choices}\n\nReason step by step, and end with the letter of your choice in \\boxed{}."  # ours
