# The learning rate is optimizer.lr times each factor in turn. A step exactly on a boundary still
# uses the earlier factor.
_target_: runner.training.schedules.piecewise
factors: [1.0, 0.1, 0.01]  # one more factor than there are boundaries
boundaries: null  # in steps from the start of the run
boundary_epochs: null  # or in epochs. With neither: at 1/2 of the run, at 3/4, at 7/8 and so on
warmup_steps: 0  # first raise the learning rate linearly to optimizer.lr over this many steps
warmup_epochs: null  # or over this many epochs
_space_:  # what a search tries if it is given no ranges
  factors.1: tag(log, interval(0.03, 0.5))
