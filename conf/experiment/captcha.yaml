# @package _global_
# Reads four-digit captchas that the captcha package generates, or your own images in data.path.
defaults:
  - override /data: captcha
  - override /model: captcha_net
  - override /optimizer: adam
  - override /decay: exponential

model:
  filters: [16, 32, 64, 64]
  kernel_sizes: [3, 3, 3, 3]
  widths: [256]
optimizer:
  lr: 2.0e-3
decay:
  staircase: true
  rate: 0.1
  epochs: 6
train:
  epochs: 8
  ema: 0.9999
objective:
  metric: val/string_accuracy
