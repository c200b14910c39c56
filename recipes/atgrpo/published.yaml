about: >-
  Qwen3-1.7B on 10×10 Plan-Path, 100 boards from the authors' generator. Taken from secondary summaries of the
  paper that match its repository's tables; the paper's own text was not available.
variants:
  atgrpo: {success: 96.0}
  models: {success: 97.0}
  untrained: {success: 10.0}
  single-grpo: {success: 11.0}
  single: {success: 5.0}
