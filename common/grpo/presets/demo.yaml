# A real pretrained model on a laptop CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: builtin:word-problems/train
eval_data: builtin:word-problems/test
steps: 15
problems: 4
group_size: 6
learning_rate: 5.0e-4
lora_rank: 16
max_new_tokens: 128
pack_tokens: 1024
eval: {limit: 200}
own_data:
  truncation_penalty: 0
  prompt: "{question} Show the calculation in one line."
  answer_format: any
  max_new_tokens: 32
  temperature: 0.7
by_checker:
  choice: {steps: 40, problems: 8, group_size: 4, learning_rate: 1.0e-4, max_new_tokens: 16}
confined_labels:  # A group holds few distinct labels, so a large one costs little more than a small one.
  prompt: "Which label fits the text? Reply with the label alone.\nLabels: {labels}\n\nText: {question}"
  steps: 90
  group_size: 64
  advantage: by_mean
  temperature: 2.0  # With label_smoothing, it keeps the right label in the group where the model is wrong.
  label_smoothing: 0.15
  grammar_weight: 0.1
  learning_rate: 1.0e-3
  trl: {lr_scheduler_type: linear, warmup_steps: 3}
with_episodes:
  learning_rate: 2.0e-4  # As in examples/calculator.py. A warm start is there to be kept.
