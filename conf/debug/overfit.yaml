# Trains on the first batch alone. A sound model and optimizer bring its loss close to 0.
mode: overfit
