# A 0.1M-parameter model on 6×6 Sokoban. No test game opens with a training game's prompt.
extends: tiny
env: sokoban
data: builtin:fresh/train
validation_data: builtin:fresh/validation
eval_data: builtin:fresh/test
game: {size: 6, view: offsets, moves_per_turn: 1}
instances: {train: 2000, validation: 300, test: 500}
turns: 10
max_new_tokens: 2
steps: 80
trl: {lr_scheduler_type: linear}
own_data: {turns: 10}
