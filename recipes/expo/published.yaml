about: Qwen2.5-3B-Instruct on MATH, pass@4 at temperature 0.7. From secondary notes on the paper.
variants:
  expo: {pass@4/level_1: 96, pass@4/level_2: 91, pass@4/level_3: 86, pass@4/level_4: 76, pass@4/level_5: 23}
  grpo: {pass@4/level_1: 91, pass@4/level_2: 84, pass@4/level_3: 77, pass@4/level_4: 39, pass@4/level_5: 2}
  expert: {pass@4/level_1: 95, pass@4/level_2: 89, pass@4/level_3: 83, pass@4/level_4: 65, pass@4/level_5: 12}
  dpo-offline: {pass@4: 54.3}
  dpo-online: {pass@4: 60.4}
  dpo-offline-expert: {pass@4: 43.7}
  dpo-online-expert: {pass@4: 49.3}
