# Worker processes on this machine that keep TensorFlow loaded. Its settings are under `sweep`.
_target_: runner.workers.pool.Pool
