# A real pretrained model on a laptop CPU. In games both roles write moves, so no sandbox is needed.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: builtin:generated/train
eval_data: builtin:generated/test
game: {tool: moves, scores: route, search: true}
shared_outcome: true
steps: 20
problems: 4
group_size: 4
learning_rate: 5.0e-4
lora_rank: 16
max_new_tokens: 128
pack_tokens: 1024
eval: {limit: 200}
own_data:
  truncation_penalty: 0
  answer_format: marked
  game: {size: 4, view: brief, moves_per_turn: 1, loose_moves: true}
  system: You give directions. Reply briefly.
  turns: 3
  max_new_tokens: 6
by_checker:
  choice: {learning_rate: 1.0e-4, max_new_tokens: 32}
