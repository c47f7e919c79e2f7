# The rate is multiplied by `rate` once per period.
_target_: runner.training.schedules.exponential
rate: 0.1
staircase: false  # true: all at once at the end of each period
steps: null  # the period, in steps
epochs: null  # or in epochs. With neither: the run after warm-up, or a third of it for a staircase
warmup_steps: 0  # the rate first rises linearly to optimizer.lr over this many steps
warmup_epochs: null  # or over this many epochs
