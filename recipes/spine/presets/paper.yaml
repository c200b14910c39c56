# "paper" marks a value reported for the paper, and "ours" one that we could not find.
# For the paper's other benchmarks, give --data one of these copies, which are our choice. Name the split, so that
# adaptation and scoring read the same one. To measure transfer, name another benchmark with --eval-data.
#   AIME, AMC     yentinglin/aime_2025@train, or the JSON files of PRIME-RL/TTRL
#   MMLU          cais/mmlu@test, or its original CSV files
#   GPQA          its CSV file
#   MedQA         GBaker/MedQA-USMLE-4-options@test
#   PubMedQA      qiaojin/PubMedQA:pqa_labeled@train, which becomes a choice of yes, no and maybe
#   SLAKE         BoKelvin/SLAKE@test, of which `language` keeps the English rows
#   MedXpertQA    TsinghuaC3I/MedXpertQA:MM@test
# The last two need --preset paper-vision. Unpack their image archive, and add --set image_folder=FOLDER.
model: Qwen/Qwen2.5-Math-1.5B  # paper
data: HuggingFaceH4/MATH-500@test  # paper: MATH-500; this copy of it is our choice
group_size: 8  # paper
top_fraction: 0.2  # paper
band_low_quantile: 0.1  # paper
band_high_quantile: 0.5  # paper
temperature: 0.7  # paper, inferred from a reimplementation
top_p: 0.95  # paper, inferred likewise
band_low_weight: 0.01  # ours
band_high_weight: 0.01  # ours
kl_weight: 0.01  # ours
learning_rate: 1.0e-6  # ours
problems: 8  # ours, as in TTRL
epochs: 10  # ours
max_prompt_tokens: 1024  # ours
max_new_tokens: 3072  # ours, as in TTRL
answer_format: boxed  # ours
pack_tokens: 8192  # ours
sample_rows: 256  # ours
eval_votes: 8  # ours
eval: {temperature: 0}  # paper: greedy pass@1
trl: {lr_scheduler_type: cosine, gradient_checkpointing: true, vllm_enable_sleep_mode: true}  # ours
by_checker:
  choice:
    choice_prompt: "{question}\n\n{choices}\n\nReason step by step, and end with the letter of your choice in \\boxed{}."  # ours
