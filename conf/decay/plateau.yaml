# The learning rate drops whenever the objective stops improving.
_target_: runner.training.schedules.Plateau
factor: 0.5  # each drop multiplies the learning rate by this
patience: 3  # evaluations without improvement before a drop
end_factor: 0.001  # the learning rate never goes below end_factor * optimizer.lr
warmup_steps: 0  # first raise the learning rate linearly to optimizer.lr over this many steps
warmup_epochs: null  # or over this many epochs
_space_:  # what a search tries if it is given no ranges
  factor: interval(0.1, 0.8)
  patience: int(interval(1, 6))
