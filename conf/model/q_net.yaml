# A Q-network, which outputs one value per action.
_target_: runner.models.q_net.q_net
convolutions: [[32, 8, 4], [64, 4, 2], [64, 3, 1]]  # filters, kernel size, stride; images only
widths: [256, 256]
_space_:  # what a search tries if it is given no ranges
  widths: [[64, 64], [128, 128], [256, 256]]
