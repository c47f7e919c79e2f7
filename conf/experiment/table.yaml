# @package _global_
# A strong first model for the table in data.path, which predicts the column data.target.
defaults:
  - override /data: csv
  - override /model: tabular
  - override /optimizer: adamw
  - override /decay: cosine
  - override /sweep: auto

task:
  auc: true
  non_negative: true
optimizer:
  lr: 3.0e-3
  beta_2: 0.95
train:
  epochs: auto
  ema: 0.99
  patience: 16
