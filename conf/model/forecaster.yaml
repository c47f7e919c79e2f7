# For data=series: a linear map from a target's window to its horizon, shared by all targets.
_target_: runner.models.forecaster.forecaster
widths: []    # hidden layers of an MLP that is added to the linear map; []: none
dropout: 0.1  # the dropout rate after each hidden layer
mixes: 4      # the other columns are mixed into at most this many series
lasso: 0.03   # an L1 penalty on their effect; higher leans more on the target's own history
_space_:  # what a search tries if it is given no ranges
  widths: [[], [64], [256], [256, 256]]
  dropout: interval(0, 0.5)
  lasso: tag(log, interval(1e-3, 0.3))
