# The learning rate falls to end_factor * optimizer.lr along a power curve.
_target_: runner.training.schedules.polynomial
power: 1.0  # 1 is a straight line
end_factor: 0.01
cycle: false  # true: after each period the learning rate jumps up and falls again
steps: null  # the period, in steps
epochs: null  # or in epochs. With neither: the run after warm-up (a third of it with cycle)
warmup_steps: 0  # first raise the learning rate linearly to optimizer.lr over this many steps
warmup_epochs: null  # or over this many epochs
_space_:  # what a search tries if it is given no ranges
  power: tag(log, interval(0.5, 3))
