# A 0.35M-parameter model on running totals of table look-ups. It shows the mechanism, and says nothing about reasoning.
model: tiny
data: builtin:totals/train
validation_data: builtin:totals/validation
eval_data: builtin:totals/test
steps: 100
problems: 12
group_size: 4
learning_rate: 3.0e-4
explanation_weight: 1.0
sample_rows: 512
pack_tokens: 4096
dpo: {learning_rate: 5.0e-5}
eval: {samples: 4, temperature: 0.7}
trl: {lr_scheduler_type: linear}  # At a constant rate, a run that has solved the task can diverge later.
own_data:
  truncation_penalty: 0
  answer_format: marked
  max_new_tokens: 19
  prompt: "{question}"
  hint_prompt: "{question}={answer}"
  answer_template: "\n\\boxed{{answer}}"
