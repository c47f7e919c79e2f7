# The task that fits the data's kind of target.
_target_: runner.tasks.auto.auto
label_smoothing: 0.0  # share of each label that is spread over all classes
class_weights: null  # one weight for each class's loss, in the order of the classes
