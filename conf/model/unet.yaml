# The U-Net of Ronneberger et al. (2015), with batch norm and padding. For images of any size.
_target_: runner.models.unet.unet
filters: [8, 16, 32]  # channels per stage; each later stage is at half the size
convolutions: 2       # per stage
_space_:  # what a search tries if it is given no ranges
  filters: [[8, 16, 32], [16, 32, 64]]
