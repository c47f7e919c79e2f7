# @package _global_
defaults:
  - override /data: csv
  - override /model: gated
data:
  path: readings.csv
  target: state
  group: pump  # a pump's readings stay in one split, so the test is on pumps never seen
task:
  metrics: [f1]
optimizer:
  lr: 0.01
train:
  epochs: 20
  batch_size: 32
