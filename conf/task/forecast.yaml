# The next steps of series. The loss uses standardised targets, and the metrics the original units.
_target_: runner.workloads.forecasts.task.Forecast
loss: mse           # a Keras loss, by name (mae, huber) or as {_target_: …}
non_negative: true  # never forecast below 0 if the file has no such value of that target
