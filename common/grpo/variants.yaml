grpo:
  about: GRPO, with every token weighing equally and no KL term
untrained:
  about: No training, only the starting model's scores
  set: {steps: 0}
centered:
  about: Advantages are not divided by the group's standard deviation
  set: {advantage: centered}
dapo:
  about: A higher upper clip, and further draws in place of tied groups
  set: {clip_high: 0.28, dynamic_sampling: 3}
