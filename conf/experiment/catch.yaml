# @package _global_
# Q-learning from pixels. A return of 0.8 means that nine balls out of ten were caught.
defaults:
  - override /data: gym
  - override /model: q_net
  - override /task: q_learning
  - override /optimizer: adam

data:
  env: catch
  capacity: 10000
  epsilon_steps: 4000
  val_episodes: 100
  test_episodes: 500
model:
  convolutions: [[16, 3, 1], [32, 4, 2]]
  widths: [64]
task:
  discount: 0.9
train:
  steps: 5120
  batch_size: 32
  log_every: 128
  eval_every: 512
objective:
  metric: val/return
