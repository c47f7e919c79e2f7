# The rate is optimizer.lr times each factor in turn. A boundary step keeps the earlier factor.
_target_: runner.training.schedules.piecewise
factors: [1.0, 0.1, 0.01]  # one more than the boundaries
boundaries: null  # steps from the start of the run
boundary_epochs: null  # or epochs. With neither: at 1/2 of the run, at 3/4, at 7/8 and so on
warmup_steps: 0  # the rate first rises linearly to optimizer.lr over this many steps
warmup_epochs: null  # or over this many epochs
