# Several processes, each with its own devices. Each batch is split among them. Run the same command
# for each process; they find each other through $TF_CONFIG or Slurm's variables.
_target_: runner.backends.multi_worker.multi_worker
local_workers: null  # or let trialrun start this many workers on this machine
trusted_network: false  # local_workers needs true: anyone who reaches a worker can run code in it
port: 23456  # under Slurm, the first port that the workers of a node listen on
join_minutes: 5  # how long to wait for the other workers
precision: float32  # or mixed_bfloat16, or mixed_float16 (which uses loss scaling)
xla: auto  # true, false, or auto: compile only when that saves time overall
threads: null  # null: one per core
deterministic: auto  # only ops with bit-identical results. auto: on for a CPU, where it is free
fast_paths: true  # false: stock Keras and TensorFlow alone, which is slower and rounds differently
