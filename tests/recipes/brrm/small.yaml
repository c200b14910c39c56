# model: llama
# The warm start gives a random model enough of the format for rewards to differ.
preset: tiny
data: builtin:faults/train
eval_data: builtin:faults/test
strict: false
criteria: [facts]
procedure: no_branching
markers: {notes_1: ["(a", "a)"], notes_2: ["(b", "b)"], check_1: ["(c", "c)"], check_2: ["(d", "d)"], verdict: ["[[", "]]"]}
warm_start: {steps: 40, batch_size: 2, learning_rate: 1.0e-2, schedule: constant}
steps: 2
problems: 2
group_size: 4
temperature: 0.5
max_new_tokens: 48
eval: {limit: 4}
