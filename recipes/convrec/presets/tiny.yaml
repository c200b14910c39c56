# A 0.14M-parameter model, a made-up catalog and a scripted teacher. It shows the mechanism, and nothing about taste.
model: tiny
data: builtin:shelf/train
eval_data: builtin:shelf/test
catalog: builtin:shelf
prompt: "{dialogue}\n"
teacher: {model: builtin:shelf}
demonstrations: {embedder: builtin:ngrams, limit: 1000, candidates: 40}
sft: {steps: 100, batch_size: 32, micro_batch_size: 32, learning_rate: 3.0e-3}
steps: 60
problems: 12
group_size: 8
learning_rate: 1.0e-3
max_new_tokens: 28
sample_rows: 512
pack_tokens: 4096
