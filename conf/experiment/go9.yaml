# @package _global_
# Minigo's 9x9 network, trained briefly. Needs data.path: SGF files or Minigo's records.
defaults:
  - override /data: go
  - override /model: dual_net
  - override /task: go
  - override /optimizer: adam
  - override /decay: cosine

data:
  size: 9
optimizer:
  lr: 6.0e-3
decay:
  warmup_steps: 50
train:
  steps: 5000
  l2: 1.0e-4
  eval_every: 500
