# A real vision-language model on a laptop CPU. A full-size image takes seconds, so its own scenes are small.
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: builtin:trays/train
eval_data: builtin:trays/test
clevr: {policies: 2, objects: [2, 4], grid: 2, side: 512, drawn_train: 8, drawn_test: 8}
image_size: 512
pretrain: {epochs: 1, batch_size: 1, learning_rate: 1.0e-3, lora_rank: 16}
sft: {epochs: 1, batch_size: 1, learning_rate: 1.0e-3, lora_rank: 16}
problems: 2
group_size: 4
learning_rate: 1.0e-4
lora_rank: 16
clip_high: 0.3
temperature: 0.8
max_prompt_tokens: 2048
pack_tokens: 1024
own_data:
  truncation_penalty: 0
  traces: {rows: 16}
  pretrain: {steps: 4}
  sft: {steps: 16}
  steps: 3
  max_new_tokens: 56
  eval: {limit: 16}
by_task:
  trays:
    policy: builtin:trays
    tile_size: 192
    prompt: "{query}"
    direct_prompt: "{query}"
    traces: {rows: 16}
    pretrain: {steps: 4, batch_size: 4}
    sft: {steps: 4, batch_size: 4}
    warm_start: {data: builtin:trays/shown, steps: 56, batch_size: 4, learning_rate: 7.0e-4, warmup: 0.15}
    steps: 30
    problems: 6
    group_size: 3
    equal_samples: true
    learning_rate: 7.0e-4
    temperature: 1.0
    kl_weight: 0
    max_new_tokens: 24
    eval: {limit: 100}
    trl: {lr_scheduler_type: linear, warmup_steps: 2}
