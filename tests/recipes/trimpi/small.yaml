# model: llava
preset: tiny
clevr: {drawn_train: 12, drawn_test: 6, pictured: 0.5}
traces: {rows: 8}
pretrain: {steps: 2, batch_size: 2}
sft: {steps: 2, batch_size: 2}
steps: 2
problems: 2
group_size: 2
kl_weight: 0.01
trl: {weight_decay: 0.1}  # A random model earns no reward, so this is what moves its weights in RL.
max_new_tokens: 6
long_answers: keep
