# GTAPolicy. Its default rows are our model-written dialogues: give GTA's own with --data GTA/dataset.json.
extends: paper
data: builtin:gta/train  # ours
eval_data: builtin:gta/test  # ours
traces: {show_answer: true}  # paper: the teacher, there Claude, is told the answer and nothing is filtered
pretrain: {batch_size: 64}  # paper
sft: {epochs: 10, batch_size: 32}  # paper
steps: 400  # paper: 50 rollouts
problems: 256  # paper
minibatches: 8  # paper: updates on 32 problems
similarity_model: FacebookAI/roberta-large  # paper: BERTScore. This is its default encoder for English
similarity_layer: 17  # ours
image_size: 896  # ours
eval: {holdout: 0.19}  # paper: 106 of 557 rows
