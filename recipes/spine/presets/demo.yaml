# A real pretrained model on a laptop CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: builtin:word-problems/demo
steps: 8
problems: 4
votes: 6
group_size: 4
learning_rate: 3.0e-4
lora_rank: 16
temperature: 0.7
pack_tokens: 1024
image_size: 512
eval_votes: 3
eval: {limit: 200}
collapse: {window: 3}
max_new_tokens: 96
sft: {learning_rate: 3.0e-4, lora_rank: 16}
own_data:
  prompt: "{question}\nAnswer in one short sentence."
  answer_format: any
  max_new_tokens: 32
by_checker:
  choice: {learning_rate: 1.0e-4, max_new_tokens: 16}
