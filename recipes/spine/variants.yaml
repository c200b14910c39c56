spine:
  about: The paper's first version, with each response's top 20% of tokens by entropy and a band between quantiles
grpo:
  about: TTRL, which is plain GRPO on majority-vote rewards
  set: &ttrl {selection: "off", band: "off"}
ttrl:
  about: Another name for grpo
  set: *ttrl
random-tokens:
  about: The control, with a random 20% of each response's tokens in place of the forking ones
  set: {selection: random}
lmsi:
  about: LMSI without its mixed prompt formats. No RL, but one round of fine-tuning on the responses that agree with their vote
  set: {self_training: lmsi}
sealong:
  about: SEALONG with word counts for embeddings. No RL, but fine-tuning on each question's most typical response
  set: {self_training: sealong}
selection-only:
  about: The policy gradient on forking tokens, with no band
  set: {band: "off"}
band-only:
  about: The band on forking tokens, with the policy gradient on every token
  set: {policy_tokens: all}
v2:
  about: The paper's second version, with Otsu's threshold, a median/MAD band and a KL anchor
  set: {selection: otsu, band: mad, kl_weight: 0.01}
leave-one-out:
  about: Each response is judged against the vote of the others
  set: {leave_one_out: true}
untrained:
  about: No adaptation, only the starting model's greedy answers and majority vote
  set: {steps: 0}
