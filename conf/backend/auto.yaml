# A GPU if there is one, else the CPU.
_target_: runner.training.backends.auto
precision: float32
xla: auto  # true, false, or auto: only where compiling pays for itself
threads: null  # null: one for each core
