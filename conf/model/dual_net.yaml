# Minigo's residual tower with a policy head and a value head, at its size for 9x9.
_target_: runner.models.dual_net.dual_net
width: 32        # channels
blocks: 9
value_width: 64  # units of the value head's hidden layer
_space_:  # what a search tries if it is given no ranges
  width: [32, 64]
