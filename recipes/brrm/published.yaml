about: >-
  Qwen3-8B trained on the paper's mix, on RewardBench (with Reasoning pooled over rows) and RM-Bench.
  From secondary sources (reviews and the model card); no baseline or ablation figure was recovered.
variants:
  brrm: {rewardbench/pooled: 91.0, rm_bench: 85.0}
