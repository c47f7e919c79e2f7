# Numeric targets. The loss uses standardised targets, and the metrics use the original units.
_target_: runner.tasks.regression.Regression
loss: mse    # a Keras loss, by name (mae, huber) or as {_target_: …}
metrics: []  # Keras metrics to add to mae, rmse and r2
target_transform: null  # log: learn the logarithm of a skewed target, and predict in its own units
non_negative: null      # never predict below 0 if no target was; null: only with model=tabular
