# A few steps, one evaluation, a save and a load, to see that all works. Nothing is recorded.
mode: quick
steps: 3
