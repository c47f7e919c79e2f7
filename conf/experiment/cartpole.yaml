# @package _global_
# Q-learning on Gymnasium's CartPole-v1, where the highest possible return is 500.
defaults:
  - override /data: gym
  - override /model: q_net
  - override /task: q_learning
  - override /optimizer: adam
  - override /decay: cosine

optimizer:
  lr: 2.3e-3
train:
  steps: 25600
  clip_norm: 10.0
  log_every: 128
  eval_every: 1280
objective:
  metric: val/return
