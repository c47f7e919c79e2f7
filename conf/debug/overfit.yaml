# Trains on the first batch only. A working model and optimizer bring its loss close to 0.
mode: overfit
