# Several processes, each with its own devices and a share of every batch. The same command runs
# on each, and they find each other through $TF_CONFIG or Slurm's variables.
_target_: runner.backends.multi_worker.multi_worker
local_workers: null  # instead, start this many on this machine
port: 23456  # under Slurm, the first port that the workers of a node listen on
join_minutes: 5  # how long to wait for the other workers
precision: float32  # or mixed_bfloat16, or mixed_float16, which comes with loss scaling
xla: auto  # true, false, or auto: only where compiling pays for itself
threads: null  # null: one for each core
deterministic: auto  # only ops that repeat bit for bit. auto: on a CPU, where it costs nothing
