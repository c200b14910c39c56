about: >-
  Qwen2.5-Math-1.5B adapted on MATH-500 and scored on it, in the paper's first version.
  The figures come from second-hand notes on the paper and were not checked against its text.
variants:
  untrained: {pass@1: 30.20}
  grpo: {pass@1: 66.42}
  spine: {pass@1: 77.00}
# From the same notes, pass@1 in percent:
#   Qwen2.5-VL-3B   MathVision  SLAKE  MedXpertQA-MM  MedQA  PubMedQA
#   untrained       19.65       26.17  17.17          30.40  68.00
#   grpo            22.73       30.00  22.61          51.88  71.50
#   spine           27.26       38.66  23.92          55.40  76.20
