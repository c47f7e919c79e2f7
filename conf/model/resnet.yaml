# The residual network for small images of He et al. (2015), with batch norm.
_target_: runner.models.resnet.resnet
depth: 20     # 6n+2, for n blocks in each of three stages: 8, 14, 20, 32, 56, 110
width: 16     # channels of the first stage; each later stage doubles them
dropout: 0.0  # the dropout rate before the logits
_space_:  # what a search tries if it is given no ranges
  width: [16, 32]
  dropout: interval(0, 0.3)
