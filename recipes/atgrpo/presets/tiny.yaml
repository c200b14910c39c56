# A 0.1M-parameter model on 5×5 Plan-Path. It shows the mechanism, and says nothing about planning.
model: tiny
data: builtin:generated/train
eval_data: builtin:generated/test
game: {size: 5, tool: moves, view: symbols, moves_per_turn: 2}
instances: {train: 1000}
steps: 70
problems: 16
group_size: 4
learning_rate: 1.0e-3
max_new_tokens: 3
sample_rows: 1024
pack_tokens: 4096
