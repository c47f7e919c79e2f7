# @package _global_
# ClusterFuzz's model sizes, for a folder of fuzzer inputs in data.path. After training, `trialrun
# generate` writes new inputs.
defaults:
  - override /data: text
  - override /model: byte_gru
  - override /task: next_byte
  - override /optimizer: adam

data:
  length: 30
model:
  width: 512
  layers: 3
  embedding: null
  dropout: 0.2
train:
  epochs: 10
  batch_size: 100
  eval_every: 200
checkpoint:
  every: 500
  keep: 10
objective:
  metric: val/bits_per_byte
