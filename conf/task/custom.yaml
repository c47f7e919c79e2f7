# Your own trialrun.Task: task._target_=MODULE.NAME, with its arguments beside it.
_target_: ???
