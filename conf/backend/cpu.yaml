# The CPU, even where there is a GPU.
_target_: runner.training.backends.cpu
precision: float32
xla: auto  # true, false, or auto: only where compiling pays for itself
threads: null  # null: one for each core
