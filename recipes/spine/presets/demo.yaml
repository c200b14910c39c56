# A real pretrained model on a laptop CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: builtin:word-problems/demo
prompt: "{question} Reply with one short equation."
choice_prompt: "{question}\n{choices}\nReply with the letter of the correct option."
answer_format: any
steps: 12
problems: 4
votes: 8
group_size: 4
learning_rate: 3.0e-4
lora_rank: 16
temperature: 0.7
max_new_tokens: 24
pack_tokens: 1024
image_size: 512
eval_votes: 4
eval: {limit: 200}
