# The learning rate stays at optimizer.lr.
_target_: runner.training.schedules.constant
warmup_steps: 0  # first raise the learning rate linearly to optimizer.lr over this many steps
warmup_epochs: null  # or over this many epochs
