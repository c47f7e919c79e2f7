# The SegNet of Badrinarayanan et al. (2015): the decoder unpools with the encoder's indices.
_target_: runner.models.segnet.segnet
filters: [16, 32]  # channels per stage; SegNet-Basic has [64,64,64,64] and a kernel of 7
kernel_size: 3
_space_:  # what a search tries if it is given no ranges
  filters: [[16, 32], [32, 64]]
  kernel_size: [3, 5]
