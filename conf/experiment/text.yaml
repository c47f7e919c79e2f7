# @package _global_
# A small GRU on the bytes of data.path.
defaults:
  - override /data: text
  - override /model: byte_gru
  - override /task: next_byte
  - override /optimizer: adam
  - override /decay: cosine

optimizer:
  lr: 6.0e-3
train:
  steps: 1500
  batch_size: 32
  clip_norm: 1.0
  eval_every: 500
objective:
  metric: val/bits_per_byte
