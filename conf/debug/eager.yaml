# Runs the step eagerly, so that breakpoint() and print() work inside a model. It is slow.
mode: eager
