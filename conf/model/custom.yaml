# Your own function or class that returns a keras.Model: model._target_=MODULE.NAME, plus
# model.ARGUMENT=VALUE. If it has a parameter `spec`, that receives the shapes of the data.
_target_: ???
