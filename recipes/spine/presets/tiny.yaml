# A 0.35M-parameter model on running sums. It shows the mechanism, and says nothing about reasoning.
model: tiny
data: builtin:running-sum/test  # Adapted on without its labels, then scored with them.
steps: 40
problems: 8
votes: 24
group_size: 12
learning_rate: 5.0e-5
max_new_tokens: 14
sample_rows: 1024
pack_tokens: 4096
sft: {steps: 40, batch_size: 96, micro_batch_size: 96, learning_rate: 5.0e-5}
own_data:
  prompt: "{question}"
