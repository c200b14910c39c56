# A real pretrained model on a laptop CPU. Both roles write moves, so no sandbox is needed.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: builtin:generated/train
eval_data: builtin:generated/test
game: {size: 4, tool: moves, view: brief, moves_per_turn: 1, loose_moves: true}
system: Reply briefly.
turns: 3
steps: 12
problems: 3
group_size: 4
learning_rate: 5.0e-4
lora_rank: 16
max_new_tokens: 5
pack_tokens: 1024
eval: {limit: 60}
