# A small model on pairs whose request decides which faults matter. It says nothing about judging real text.
model: tiny
data: builtin:rubric/train
validation_data: builtin:rubric/validation
eval_data: builtin:rubric/test
# At −100, the few malformed traces drown the gradient of so small a batch.
rewards: {wrong: -1, malformed: -2}
steps: 90
problems: 6
group_size: 8
learning_rate: 4.0e-4
sample_rows: 512
pack_tokens: 4096
trl: {lr_scheduler_type: linear}  # At a constant rate, a run that has solved the task can diverge later.
other_data: {max_prompt_tokens: 6144}
own_data:
  max_new_tokens: 12
  criteria: [facts, logic, tone, clarity, safety, sums, code, scope, length, sources, format, news]
  max_criteria: 1
  prompts:
    branch: "{request} {response_1} {response_2} branch"
    rethink: rethink
    direct: "{request} {response_1} {response_2} judge"
    branch_only: "{request} {response_1} {response_2} branch+decide"
    no_branching: "{request} {response_1} {response_2} note"
    one_turn: "{request} {response_1} {response_2} branch+rethink"
    grading: " graded"
  markers:  # Without digits, so that the tokenizer can make each block one token.
    request: [<q>, </q>]
    response_1: [<a>, </a>]
    response_2: [<b>, </b>]
    criteria: [<c>, </c>]
    notes_1: [<na>, </na>]
    notes_2: [<nb>, </nb>]
    check_1: [<ca>, </ca>]
    check_2: [<cb>, </cb>]
    verdict: [<v>, </v>]
