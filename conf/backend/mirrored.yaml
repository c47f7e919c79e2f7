# Several devices on one machine. Each batch is split among them.
_target_: runner.backends.local.mirrored
devices: null  # a count, or a list such as [0,2]. null: every GPU, or 2 logical CPUs if none
precision: float32  # or mixed_bfloat16, or mixed_float16 (which uses loss scaling)
xla: auto  # true, false, or auto: compile only when that saves time overall
threads: null  # null: one per core
deterministic: auto  # only ops with bit-identical results. auto: on for a CPU, where it is free
fast_paths: true  # false: stock Keras and TensorFlow alone, which is slower and rounds differently
