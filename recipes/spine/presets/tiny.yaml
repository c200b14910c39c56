# A 0.1M-parameter model on look-ups that fork. It shows the mechanism, and says nothing about reasoning.
model: tiny
data: builtin:spellings/test  # Adapted on without its labels, then scored with them.
steps: 40
problems: 8
votes: 32
group_size: 8
learning_rate: 6.0e-4
trl: {lr_scheduler_type: linear}  # At a constant rate, replies come to garble what they copy into the box.
sample_rows: 1024
pack_tokens: 4096
sft: {steps: 40, batch_size: 96, micro_batch_size: 96, learning_rate: 5.0e-5}
own_data:
  max_new_tokens: 26
  answer_format: marked
  prompt: "{question}"
