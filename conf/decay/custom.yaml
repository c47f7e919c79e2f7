# Your own schedule: decay._target_=MODULE.NAME returns a function from the step to a multiple of
# optimizer.lr. If it has a parameter `total_steps`, that is told the length of the run.
_target_: ???
warmup_steps: 0
warmup_epochs: null
