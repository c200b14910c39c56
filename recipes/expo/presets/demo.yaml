# A real pretrained model on a laptop CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: builtin:word-problems/train
eval_data: builtin:word-problems/test
steps: 12
problems: 10
group_size: 3
learning_rate: 5.0e-4
lora_rank: 16
explanation_weight: 0.5
temperature: 0.7
max_new_tokens: 96
truncated_explanations: trim
pack_tokens: 1024
dpo: {learning_rate: 1.0e-4}
eval: {limit: 200}
own_data:
  truncation_penalty: 0
  prompt: "{question} Show the calculation in one line."
  hint_prompt: "{question} Show the calculation in one line. It equals {answer}."
  filter_explanations: true  # Unfiltered, a model this small learns to state a result with no working.
  truncated_explanations: drop
  refresh_every: 0  # One large batch is much faster on a CPU.
  answer_format: any  # The untrained model marks no answer, so its last number counts.
  answer_template: "\nAnswer: {answer}"
  max_new_tokens: 40
  steps: 36
  problems: 8
  group_size: 4
  learning_rate: 4.0e-4
  eval: {limit: 400}
  trl: {lr_scheduler_type: linear, warmup_steps: 2}
by_checker:
  choice:  # Labelled text. A model this small seldom gives a reason, so most targets are the label alone.
    steps: 80
    problems: 8
    group_size: 4
    explanation_weight: 4.0
    target_average: sequence
    filter_explanations: true
    unexplained: answer
    max_new_tokens: 16
    eval: {limit: 500}
    trl: {lr_scheduler_type: linear, warmup_steps: 3}
  json:  # Extraction. A model this small explains in prose and then learns the prose, so the target is the object alone.
    steps: 80
    problems: 12
    group_size: 2
    learning_rate: 1.0e-3
    targets: answer
    explanation_weight: 4.0
    max_new_tokens: 128
    eval: {limit: 500}
    trl: {lr_scheduler_type: linear, warmup_steps: 3}
