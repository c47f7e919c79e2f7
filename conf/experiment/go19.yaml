# @package _global_
# Minigo's 19x19 network and recipe, which needs accelerators. It makes one pass over data.path.
defaults:
  - override /data: go
  - override /model: dual_net
  - override /task: go
  - override /optimizer: momentum
  - override /decay: piecewise

data:
  size: 19
model:
  width: 256
  blocks: 19
  value_width: 256
optimizer:
  lr: 0.01
  momentum: 0.9
decay:
  boundaries: [400000, 600000]
  factors: [1.0, 0.1, 0.01]
train:
  epochs: 1
  batch_size: 256
  l2: 1.0e-4
  eval_every: 5000
