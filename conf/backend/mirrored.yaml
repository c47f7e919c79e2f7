# Several devices of one machine, each with a share of every batch.
_target_: runner.backends.local.mirrored
devices: null  # a count, or a list such as [0,2]. null: every GPU. With no GPU, logical CPUs (2)
precision: float32  # or mixed_bfloat16, or mixed_float16, which comes with loss scaling
xla: auto  # true, false, or auto: only where compiling pays for itself
threads: null  # null: one for each core
deterministic: auto  # only ops that repeat bit for bit. auto: on a CPU, where it costs nothing
