# The next steps of series. The loss uses standardised targets, and the metrics the original units.
_target_: runner.workloads.forecasts.task.Forecast
loss: null          # mase, or a Keras loss by name or as {_target_: …}; null: mase or mse, by the data
non_negative: true  # never forecast below 0 if the file has no such value of that target
