# Dense layers over flattened inputs. The input shape and output count come from the data.
_target_: runner.models.mlp.mlp
widths: [128, 64]  # units per hidden layer; [] gives a linear model
activation: relu   # any Keras activation name
dropout: 0.0       # the dropout rate after each hidden layer
_space_:  # what a search tries if it is given no ranges
  widths: [[64], [256], [128, 64], [256, 128], [512, 256], [256, 256, 256]]
  dropout: interval(0, 0.5)
