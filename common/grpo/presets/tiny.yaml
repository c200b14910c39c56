# A 0.1M-parameter model that picks the largest of three digits. It shows that the loop learns, in seconds.
model: tiny
data: builtin:largest/train
eval_data: builtin:largest/test
steps: 30
problems: 8
group_size: 6
learning_rate: 2.0e-4
sample_rows: 512
pack_tokens: 4096
own_data:
  max_new_tokens: 14
  answer_format: marked
  truncation_penalty: 0
  prompt: "{question}"
  eval: {samples: 4, temperature: 1.0}  # Greedy decoding hides the random half.
