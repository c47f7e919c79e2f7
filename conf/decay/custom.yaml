# Your own schedule: decay._target_=MODULE.NAME returns a function that maps the step to a
# multiplier of optimizer.lr. If it has a parameter `total_steps`, that receives the run's length.
# It may also be, or return, a Keras LearningRateSchedule. That gives the rate itself.
_target_: ???
warmup_steps: 0  # first raise the learning rate linearly to optimizer.lr over this many steps
warmup_epochs: null  # or over this many epochs
