# "paper" marks a value from the paper or its released code, and "ours" one that we chose.
# To leave one dataset out, as the paper's ablation does, give --data for each of the other three.
model: Qwen/Qwen3-8B  # paper; for Qwen/Qwen3-14B it has learning_rate 1.0e-6
data:
  - nvidia/HelpSteer3@train  # paper
  - Skywork/Skywork-Reward-Preference-80K-v0.2@train  # paper
  - builtin:code-sample  # paper
  - xinlai/Math-Step-DPO-10K@train  # paper
skip_sources: [magpie_ultra]  # paper
code_sample: {source: Vezora/Code-Preference-Pairs@train, rows: 8000, seed: 42}  # paper
eval_data:  # paper; it also has RMB, which is not on the Hub
  - allenai/reward-bench@filtered
  - THU-KEG/RM-Bench@train
own_data: {bad_rows: skip}  # ours: over-long rows are named and left out
strict: true  # ours: the released code checks the verdict only
guided: true  # ours: the released code's message before turn 2 is fixed, whatever criteria were picked
stop_in_thinking: false  # ours
rewards: {correct: 0, wrong: -10, malformed: -100}  # paper
advantage: leave_one_out  # paper
steps: 4000  # paper: at most 1,000 rollouts, of four updates each
problems: 64  # paper: 128 ordered pairs
group_size: 8  # paper
minibatches: 4  # paper: 256 traces per update
learning_rate: 5.0e-7  # paper
clip_low: 0.2  # paper
clip_high: 0.28  # paper
kl_weight: 0.001  # paper
average: token  # paper
temperature: 1.0  # paper
max_trace_tokens: 16384  # paper: for the prompt and both turns
max_new_tokens: 16384  # paper: a turn has no limit but that
max_prompt_tokens: 8192  # ours
pack_tokens: 16384  # ours
sample_rows: 256  # ours
eval: {temperature: 1.0, max_new_tokens: 8192}  # paper
trl:
  warmup_steps: 200  # paper: 50 rollouts, but from 0 where it starts at a tenth of the rate
  weight_decay: 0  # paper
  max_grad_norm: 1.0  # paper
  gradient_checkpointing: true  # ours
  vllm_enable_sleep_mode: true  # ours
