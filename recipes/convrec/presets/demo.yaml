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
  constrain: true  # The catalog is the grammar, so no list repeats or invents a title.
  demonstrations:
    limit: 48
    # A teacher this small seldom finishes a list. Remap spreads its one title over the catalog.
    list_prompt: "Request: {dialogue}\nGive the title of one film for this request, and nothing else."
  sft: {steps: 28}
  max_new_tokens: 56  # These limits fit five film titles, and the teacher's one.
  teacher: {max_new_tokens: 32}
  steps: 24
  problems: 6
  group_size: 4
  learning_rate: 3.0e-4
  kl_weight: 0
  trl: {lr_scheduler_type: linear}
  eval: {limit: 220}
