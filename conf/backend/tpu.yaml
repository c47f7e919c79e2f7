# A TPU, with each core taking a share of every batch.
_target_: runner.backends.tpu.tpu
address: null  # local on a TPU VM, else grpc://HOST:PORT. It is never looked up
precision: float32  # or mixed_bfloat16, or mixed_float16, which comes with loss scaling
xla: auto  # true, false, or auto: only where compiling pays for itself
threads: null  # null: one for each core
deterministic: auto  # only ops that repeat bit for bit. auto: on a CPU, where it costs nothing
