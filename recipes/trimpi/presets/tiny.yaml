# A 0.36M-parameter vision-language model on drawn scenes. It shows the mechanism, and says nothing about reasoning.
model: tiny
data: builtin:clevr/train
validation_data: builtin:clevr/validation
eval_data: builtin:clevr/test
clevr:
  policies: 6
  values: [red, green, blue, yellow, cube, sphere, cylinder]
  style: terse
  objects: [1, 3]
  grid: 2
  side: 32
  balanced: true
  drawn_train: 1200
  drawn_test: 1000
pretrain: {steps: 6, batch_size: 16, micro_batch_size: 16, learning_rate: 1.0e-4}
sft: {steps: 14, batch_size: 16, micro_batch_size: 16, learning_rate: 3.0e-4, lora_rank: 0}
steps: 160
problems: 12
group_size: 4
equal_samples: true
learning_rate: 1.5e-4
clip_high: 0.3
sample_rows: 512
pack_tokens: 4096
own_data:
  truncation_penalty: 0
  prompt: "{query}"
  direct_prompt: "{query}"
  traces: {rows: 48}
  max_new_tokens: 14
  checks: {blank_images: true}
