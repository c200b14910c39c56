# A real pretrained model on a laptop CPU. It is its own teacher, and is too small to describe or rate films.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: builtin:films/train
eval_data: builtin:films/long-test
list_length: 5
teacher: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_new_tokens: 256, concurrency: 48}
demonstrations:
  embedder: builtin:ngrams
  describe: false
  reflect: false
  # A hundred rows cannot fit two numbers per item under the paper's weak penalties.
  weight_penalty: 10
  bias_penalty: 10
sft: {batch_size: 4, learning_rate: 1.5e-3, lora_rank: 16}
problems: 3
group_size: 4
learning_rate: 1.0e-4
lora_rank: 16
pack_tokens: 1024
own_data:
  catalog: builtin:films/titles
  prompt: "{dialogue}\nList {count} {things}."
  things: films
  matching: films
  demonstrations: {limit: 96}
  sft: {steps: 24}
  max_new_tokens: 56  # These limits fit five film titles.
  teacher: {max_new_tokens: 32}
  steps: 48
  problems: 4
  group_size: 6
  learning_rate: 5.0e-4
  stop_bonus: 0.5  # At the paper's 0.1, a model this small can forget to stop.
  trl: {lr_scheduler_type: linear}
  eval: {limit: 220}
