# @package _global_
# A small convnet on Fashion-MNIST.
defaults:
  - override /data: fashion_mnist
  - override /model: convnet
  - override /optimizer: adam
  - override /decay: cosine

optimizer:
  lr: 3.0e-3
decay:
  warmup_steps: 100
train:
  epochs: 5
objective:
  metric: val/accuracy
