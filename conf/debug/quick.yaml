# A smoke test: a few steps, one evaluation, a save and a load. Nothing is recorded.
mode: quick
steps: 3
