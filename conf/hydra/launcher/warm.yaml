# Warm worker processes on this machine. Its settings are under `sweep`.
_target_: runner.sweep.pool.Pool
