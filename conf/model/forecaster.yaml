# For data=series: a map from a target's window to its horizon, shared by all targets and series.
_target_: runner.models.forecaster.forecaster
embeds_columns: true  # false: one network, on the plain window that a model of your own gets
widths: null  # hidden layers of an MLP beside the linear map; null: [128, 128] from 20 series on
dropout: 0.1  # the dropout rate after each hidden layer
mixes: 4      # the other columns are mixed into at most this many series
lasso: 0.03   # an L1 penalty on their effect; higher leans more on the target's own history
_space_:  # what a search tries if it is given no ranges
  widths: [[], [64], [128, 128], [256, 256]]
  dropout: interval(0, 0.5)
  lasso: tag(log, interval(1e-3, 0.3))
