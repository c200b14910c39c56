# ClevrPolicy-T at depth 6. "paper" marks a value reported for the paper, and "ours" one that is our choice.
# For the paper's other experiments, add:
#   CLEVR's own scenes     --data CLEVR_v1.0/scenes/CLEVR_train_scenes.json
#                          --eval-data CLEVR_v1.0/scenes/CLEVR_val_scenes.json --set clevr.images=CLEVR_v1.0/images
#                          (github.com/facebookresearch/clevr-dataset-gen; Stanford and FAIR, CC BY 4.0)
#   ClevrPolicy-M          --set clevr.pictured=0.5 (the share is ours; the paper's teacher here is Claude Sonnet 4)
#   Other depths, 3B       --set clevr.depth=4, or --model Qwen/Qwen2.5-VL-3B-Instruct
#   RL on traced rows      --variant traced-rows --set policy_rollout=false, with or without --set pretrain.steps=0
#   The policy restored    --set checks.with_policy=true
#   Prefill time saved     --set checks.prefill_rows=100 --set engine=local (vLLM's prefix cache hides the cost)
#   Forgetting             multiple-choice rows in --eval-data. A run's "before" is the model after SFT, so to cover
#                          all three stages, score those rows with `eval --model BASE` and `eval --run RUN`
#   Direct SFT on GTA      --preset paper-gta --variant direct-sft --set sft.epochs=10
model: Qwen/Qwen2.5-VL-7B-Instruct  # paper
data: builtin:clevr/train  # ours: drawn scenes. The paper has CLEVR's, as above
eval_data: builtin:clevr/test  # ours
clevr:
  depth: 6  # paper
  policies: 10  # paper
  pictured: 0  # paper: the -T set
  drawn_train: 2000  # paper: 2,000 images under each policy
  max_scenes: 2000  # paper
  drawn_test: 200  # paper: 2,000 test rows
teacher:  # paper: it sees the policy for every row, and the traces that reach the answer are kept, about 2,500
  model: Qwen/Qwen2.5-VL-7B-Instruct  # paper
  max_new_tokens: 1024  # ours
  concurrency: 32  # ours
train_vision: true  # paper: pretraining and RL tune all weights
pretrain:
  epochs: 5  # paper
  learning_rate: 1.0e-5  # paper
  batch_size: 128  # paper
  lora_rank: 0  # paper
  micro_batch_size: 1  # ours
sft:
  epochs: 5  # paper
  learning_rate: 1.0e-4  # paper
  batch_size: 64  # paper
  lora_rank: 8  # paper
  micro_batch_size: 4  # ours
epochs: 2  # paper: 104 rollouts
problems: 384  # paper
minibatches: 12  # paper: updates on 32 problems
learning_rate: 1.0e-6  # paper
clip_low: 0.2  # paper
clip_high: 0.3  # paper
kl_weight: 0.01  # paper
average: sequence  # paper: 1/2G over the samples
group_size: 5  # ours
format_weight: 0.1  # ours
max_prompt_tokens: 8192  # ours
max_new_tokens: 1024  # ours
pack_tokens: 8192  # ours
sample_rows: 256  # ours
checks: {override: true}  # paper
eval: {limit: 2000}  # paper
trl: {gradient_checkpointing: true, vllm_enable_sleep_mode: true}  # ours
truncation_penalty: 0  # paper: it names none
