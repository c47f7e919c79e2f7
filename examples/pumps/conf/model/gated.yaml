# model=gated. Everything but _target_ is an argument of that function.
_target_: nets.gated
width: 32
dropout: 0.1
