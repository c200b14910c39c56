about: >-
  Qwen3-1.7B on 10×10 Plan-Path, 100 boards from the authors' generator. Taken from secondary summaries of the
  paper that match its repository's tables; the paper's own text was not available.
variants:
  atgrpo: {success: 96.0}
  models: {success: 97.0}
  untrained: {success: 10.0}
  single-grpo: {success: 11.0}
  single: {success: 5.0}
# From the same summaries, success in percent on the paper's other tasks:
#   Qwen3-1.7B    Sudoku  Sokoban  LiveCodeBench  APPS  CodeContests  AIME24  AIME25  Olympiad
#   single         7       0       11.6           16.2  3.6           13.4     9.8    22.2
#   single-grpo   29       3       18.8           17.0  3.0           10.0     6.7    23.8
#   untrained     69       0       19.0           16.6  3.6           13.3    13.0    35.9
#   atgrpo        99      10       20.9           17.6  4.8           16.7    16.7    39.6
#   models        99      11.5     24.0           18.6  7.8           13.3    18.3    35.2
