# The learning rate is multiplied by `rate` once per period.
_target_: runner.training.schedules.exponential
rate: 0.1
staircase: false  # false: smoothly; true: in one drop at the end of each period
steps: null  # the period, in steps
epochs: null  # or in epochs. With neither: the run after warm-up (a third of it with staircase)
warmup_steps: 0  # first raise the learning rate linearly to optimizer.lr over this many steps
warmup_epochs: null  # or over this many epochs
_space_:  # what a search tries if it is given no ranges
  rate: tag(log, interval(0.01, 0.7))
