about: >-
  Qwen2.5-Math-1.5B adapted on MATH-500 and scored on it, in the paper's first version.
  The figures come from second-hand notes on the paper and were not checked against its text.
variants:
  untrained: {pass@1: 30.20}
  grpo: {pass@1: 66.42}
  spine: {pass@1: 77.00}
