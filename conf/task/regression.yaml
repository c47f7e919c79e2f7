# Numbers. The loss is on standardised targets, and the metrics are in their own units.
_target_: runner.tasks.regression.Regression
loss: mse    # a Keras loss, by name (mae, huber) or as {_target_: …}
metrics: []  # Keras metrics to add to mae, rmse and r2
