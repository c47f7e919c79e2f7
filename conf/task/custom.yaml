# Your own trialrun.Task: task._target_=MODULE.NAME, plus task.ARGUMENT=VALUE.
_target_: ???
