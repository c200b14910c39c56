# "paper" marks a value from the paper or its code, and "ours" one that they leave open.
# Reddit-v2 is an archive that github.com/yaochenzhu/Rank-GRPO links under "Datasets". Unpack it, and name the
# folder with --set reddit_folder=FOLDER. Its catalog is a pickle, and opening one can run code, so convert it
# yourself, in that folder, if you trust it:
#   python -c "import pandas as p; p.DataFrame(list(p.read_pickle('gt_catalog.pkl')), columns=['title', 'year']).to_csv('gt_catalog.csv', index=False)"
#
# To train on the authors' released demonstrations, and not pay for a teacher:
#   grpo-recipes train convrec --preset paper --variant sft-only --data builtin:reddit-v2/sft --eval-data builtin:reddit-v2/validation --out runs/sft
#   grpo-recipes train convrec --preset paper --variant no-sft --model runs/sft
#
# For the paper's other experiments, add:
#   Llama     --model meta-llama/Llama-3.2-3B-Instruct (the paper lowers its rate in epoch 2, and this does not)
#   ReDial    --data community-datasets/re_dial@train --set catalog=community-datasets/re_dial@train (our conversion)
#   SFT without Reflect, or Remap too    --steps 0, with --variant no-reflect or no-remap-reflect
# GPT-4o and its like are scored with: grpo-recipes eval convrec --model NAME --base-url URL. CRAG is not included.
model: Qwen/Qwen2.5-0.5B-Instruct  # paper
data: builtin:reddit-v2/train  # paper
eval_data: builtin:reddit-v2/test  # paper
own_data: {catalog: builtin:reddit-v2, things: films, demonstrations: {share: 0.25}}  # paper
matching: films  # paper. Not under own_data, since Reddit-v2 may come as files of any name
exact_filter: true  # paper
keep_instruction: true  # paper: the prompts as released
bad_rows: skip  # ours
list_length: 20  # paper
teacher:
  model: gpt-4o  # paper
  base_url: https://api.openai.com/v1  # ours
  max_new_tokens: 1024  # ours
demonstrations:
  embedder: NovaSearch/stella_en_400M_v5  # paper
  context_weight: 1  # paper
  candidates: 100  # paper
  rating_weight: 0.5  # paper
  weight_penalty: 0.01  # paper
  bias_penalty: 0.01  # paper
sft:
  steps: 1500  # paper: the checkpoint that RL starts from; its schedule there runs on to 10 epochs
  batch_size: 192  # paper
  learning_rate: 5.0e-5  # paper
  schedule: cosine  # paper
  warmup: 0.05  # paper
epochs: 2  # paper
problems: 48  # ours: the paper's batch of 384, read as lists
group_size: 8  # paper
learning_rate: 1.0e-6  # paper
kl_weight: 1.0e-3  # paper
clip_low: 0.06  # paper
clip_high: 0.08  # paper
temperature: 1  # paper
max_prompt_tokens: 2048  # paper
max_new_tokens: 1024  # paper
pack_tokens: 8192  # ours
sample_rows: 384  # ours
trl:
  adam_beta2: 0.99  # paper
  gradient_checkpointing: true  # ours
  vllm_enable_sleep_mode: true  # ours
  save_steps: 500  # ours
