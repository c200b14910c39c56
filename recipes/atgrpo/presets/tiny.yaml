# A 0.1M-parameter model on 5×5 Plan-Path. It shows the mechanism, and says nothing about planning.
model: tiny
data: builtin:generated/train
validation_data: builtin:generated/validation
eval_data: builtin:generated/test
game: {tool: moves, scores: route, search: true}
shared_outcome: true
instances: {train: 1000, validation: 500}
steps: 50
problems: 16
group_size: 4
learning_rate: 1.0e-3
sample_rows: 1024
pack_tokens: 4096
own_data:
  truncation_penalty: 0
  answer_format: marked
  game: {size: 5, view: symbols, moves_per_turn: 1}  # The model reads only this view.
  turns: 8
  max_new_tokens: 2
