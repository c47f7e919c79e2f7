# Your own function or class that gives a keras.Model: model._target_=MODULE.NAME, with its
# arguments beside it. If it has a parameter `spec`, that is told the shapes of the data.
_target_: ???
