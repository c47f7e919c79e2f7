# One GPU. It takes memory as it needs it, not all at once.
_target_: runner.backends.local.gpu
device: 0  # among those that CUDA_VISIBLE_DEVICES shows
precision: float32  # or mixed_bfloat16, or mixed_float16, which comes with loss scaling
xla: auto  # true, false, or auto: only where compiling pays for itself
threads: null  # null: one for each core
deterministic: auto  # only ops that repeat bit for bit. auto: on a CPU, where it costs nothing
