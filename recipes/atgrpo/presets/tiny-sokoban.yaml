# A 0.1M-parameter model on 6×6 Sokoban. No test game opens with a training game's prompt.
extends: tiny
env: sokoban
data: builtin:fresh/train
validation_data: builtin:fresh/validation
eval_data: builtin:fresh/test
instances: {train: 2000, validation: 300, test: 500}
steps: 80
trl: {lr_scheduler_type: linear}
own_data:
  game: {size: 6, view: offsets}
  turns: 10
