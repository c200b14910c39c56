# model: llama
# The warm start gives a random model enough of the format for rewards to differ.
preset: tiny
data: builtin:faults/train
eval_data: builtin:faults/test
strict: false
criteria: [facts]
procedure: no_branching
# The wording is spelled out, so that it also holds for rows in a file.
prompts: {no_branching: "{request} {response_1} {response_2} note", rethink: rethink}
markers:
  request: [<q>, </q>]
  response_1: [<a>, </a>]
  response_2: [<b>, </b>]
  notes_1: ["(a", "a)"]
  notes_2: ["(b", "b)"]
  check_1: ["(c", "c)"]
  check_2: ["(d", "d)"]
  verdict: ["[[", "]]"]
warm_start: {steps: 40, batch_size: 2, learning_rate: 1.0e-2, schedule: constant}
steps: 2
problems: 2
group_size: 4
temperature: 0.5
max_new_tokens: 48
eval: {limit: 4}
