# "paper" marks a value reported for the paper or set in its authors' code, and "ours" one that they leave open.
# For the paper's other experiments, add these. Each task combines with --model Qwen/Qwen3-8B.
#   Sokoban, Sudoku     --env sokoban, or --env sudoku
#   Code, 1.7B          --env code --data 'codeparrot/apps@test[500:4500]' --eval-data 'codeparrot/apps@test[:500]'
#   Code, 8B            --env code --data deepmind/code_contests --eval-data livecodebench/code_generation_lite:v6
#   Math                --env math --data POLARIS-Project/Polaris-Dataset-53K --eval-data Maxwell-Jia/AIME_2024
#                       (for code and math, also --set eval.temperature=0.6)
#   The tool agent alone    --variant single-grpo --set solo_role=tool
#   Policies swapped        --variant models, and then `eval atgrpo --run RUN --set swap=true`
#   Teams with a judge      --variant team-3, team-5 or team-7, on math (the mix of roles is ours);
#                           add --set sampling=trajectory for their GRPO baseline
# An APPS source may name a difficulty, as in codeparrot/apps:interview. LiveCodeBench's v6 is the file test6.jsonl,
# v5_v6 is two files, and release_v6 all six. Private tests count too, where the authors' code uses the public ones.
model: Qwen/Qwen3-1.7B  # paper
chat_template_kwargs: {enable_thinking: false}  # paper
env: plan-path  # paper
data: builtin:hard/train  # ours: the paper's kind of board, from our generator
eval_data: builtin:hard/test  # ours
instances:
  train: 12800  # ours
  test: 100  # paper
game:
  walls: 0.22  # paper
  scores: route  # paper: its checks, in formulas of ours
  search: true  # paper
  discount: 1.0  # ours: the authors' 0.99 pays for wasted moves
shared_outcome: true  # paper
turns: 4  # paper
group_size: 4  # paper
team_weight: 1.0  # paper
problems: 128  # paper
minibatches: 2  # paper: 64 problems each
steps: 400  # paper: its code's 200 rollouts (of 32 problems there), of two optimiser steps here
learning_rate: 1.0e-6  # paper
average: token  # paper: as in its code
kl_weight: 0  # paper
temperature: 1.0  # paper; its game configurations use 1.5
format_credit: true  # paper, for code and math
max_new_tokens: 4096  # paper
max_prompt_tokens: 4096  # ours
history_bytes: 8000  # ours
pack_tokens: 16384  # ours
sample_rows: 512  # ours
sandbox: {seconds: 20}  # paper
eval: {temperature: 0}  # paper, for games; 0.6 for code and math
trl:
  weight_decay: 0.01  # paper
  gradient_checkpointing: true  # ours
  vllm_enable_sleep_mode: true  # ours
truncation_penalty: 0  # paper: it names none
answer_format: marked  # ours
