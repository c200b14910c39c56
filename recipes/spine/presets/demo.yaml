# A real pretrained model on a laptop CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: builtin:kinds/test  # Adapted on without its labels, then scored with them.
steps: 8
problems: 4
votes: 6
group_size: 4
learning_rate: 3.0e-4
lora_rank: 16
temperature: 0.7
pack_tokens: 1024
image_size: 512
eval_votes: 3
eval: {limit: 200}
collapse: {window: 3}
max_new_tokens: 96
sft: {learning_rate: 3.0e-4, lora_rank: 16}
own_data:
  prompt: "{question}"
  answer_format: any
  max_new_tokens: 14
  steps: 24
  problems: 8
  votes: 16
  group_size: 8
  learning_rate: 6.0e-5  # At 3e-4 the model comes to agree with itself on wrong sums.
  temperature: 1.0
  eval_votes: 0
  eval: {limit: 300, samples: 4, temperature: 1.0}
  trl: {lr_scheduler_type: linear}
by_task:
  kinds:
    checker: choice
    labels: [bird, fish, fruit, tool, city, sport, clothing, vehicle, job, tree]
    prompt: "Categories: {labels}\n\nWhich category is \"{question}\" in?"
    max_new_tokens: 10
    trust_truncated: true
    steps: 16
    votes: 32  # With 16, some seeds come to give every question the same category.
    learning_rate: 3.0e-4
    temperature: 0.7
    eval: {samples: 1, temperature: 0}
by_checker:
  choice: {learning_rate: 1.0e-4, max_new_tokens: 16}
