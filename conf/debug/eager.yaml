# The same step, run op by op, so that breakpoint() and print() work inside a model. It is slow.
mode: eager
