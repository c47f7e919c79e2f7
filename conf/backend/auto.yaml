# Uses every GPU, or the CPU if there is none.
_target_: runner.backends.local.auto
precision: float32  # or mixed_bfloat16, or mixed_float16 (which uses loss scaling)
xla: auto  # true, false, or auto: compile only when that saves time overall
threads: null  # null: one per core
deterministic: auto  # only ops with bit-identical results. auto: on for a CPU, where it is free
fast_paths: true  # false: stock Keras and TensorFlow alone, which is slower and rounds differently
batch_shards: auto  # true: each CPU thread computes part of a batch. auto: if it pays
