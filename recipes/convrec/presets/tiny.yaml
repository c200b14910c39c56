# A 0.27M-parameter model, a made-up catalog and a scripted teacher. It shows the mechanism, and nothing about taste.
model: tiny
data: builtin:shelf/tastes/train
validation_data: builtin:shelf/tastes/validation
eval_data: builtin:shelf/tastes/test
list_length: 10
demonstrations: {embedder: builtin:ngrams, candidates: 24}
sft: {steps: 60, batch_size: 32, micro_batch_size: 32, learning_rate: 1.0e-3}
steps: 60
problems: 12
group_size: 8
learning_rate: 3.0e-4
sample_rows: 512
pack_tokens: 4096
unless_set:
  catalog:  # Its items are made up, so only rows that were written from it can name them.
    catalog: builtin:shelf
    teacher: {model: builtin:shelf}
own_data:
  prompt: "{dialogue}\n"
  things: films
  matching: films
  demonstrations: {limit: 1000}
  max_new_tokens: 16
