# A real pretrained model on a laptop CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: builtin:kinds/train
eval_data: builtin:kinds/test
warm_start: {steps: 14, batch_size: 2, learning_rate: 2.0e-3, lora_rank: 16}
problems: 2
group_size: 4
learning_rate: 1.0e-4
lora_rank: 16
temperature: 0.7
max_prompt_tokens: 6144
pack_tokens: 1024
sample_rows: 32
other_data: {max_new_tokens: 512}
own_data:
  # The warm start teaches the format and the criteria, so the prompts leave them out.
  prompts:
    branch: "{request}\n{response_1}\n{response_2}\nName the criteria, and what to check."
    rethink: Check, then decide.
    direct: "{request}\n{response_1}\n{response_2}\nCheck, then decide."
    branch_only: "{request}\n{response_1}\n{response_2}\nName the criteria, note faults, then decide."
    no_branching: "{request}\n{response_1}\n{response_2}\nSay what to check, on all of: {criteria}."
    one_turn: "{request}\n{response_1}\n{response_2}\nName the criteria and what to check. Check, then decide."
  steps: 3
  max_new_tokens: 96
  eval: {limit: 10}
by_task:
  kinds:
    prompts:
      branch: "{response_1}{response_2}{request}Topic?"
      rethink: Decide
      direct: "{response_1}{response_2}{request}Which topic?"
    markers:  # Each is one token, and a CPU pays by the token.
      request: ["<<", ">>"]
      response_1: ["[[", "1)"]
      response_2: ["((", "2)"]
      criteria: ["**", "::"]
      verdict: ["$$", "%%"]
    strict: false
    rewards: {wrong: -1, malformed: -2}
    warm_start: {data: builtin:kinds/shown, steps: 48, batch_size: 4, learning_rate: 1.5e-3}
    both_orders: false
    steps: 48
    problems: 8
    learning_rate: 3.0e-4
    temperature: 1.0
    max_new_tokens: 16
    eval: {limit: 300}
    trl: {lr_scheduler_type: linear, warmup_steps: 2}
