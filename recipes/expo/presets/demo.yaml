# A real pretrained model on a laptop CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: builtin:word-problems/train
eval_data: builtin:word-problems/test
prompt: "{question} Show the calculation in one line, then give the answer in \\boxed{}."
hint_prompt: "{question} The result is {answer}. Show the calculation in one line, then give the answer in \\boxed{}."
truncated_explanations: trim
steps: 16
problems: 6
group_size: 4
learning_rate: 5.0e-4
lora_rank: 16
explanation_weight: 0.5
temperature: 0.7
max_new_tokens: 48
pack_tokens: 1024
dpo: {learning_rate: 1.0e-4}
eval: {limit: 200}
