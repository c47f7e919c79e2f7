# @package _global_
# Forecasts the next data.horizon steps of data.target. Also needs data.path and data.time.
defaults:
  - override /data: series
  - override /model: forecaster
  - override /task: forecast
  - override /optimizer: adam
  - override /decay: cosine
  - override /sweep: auto

optimizer:
  lr: 3.0e-3
train:
  steps: 4000
  eval_every: 500
