# One class for each example: cross-entropy on logits, scored by accuracy.
_target_: runner.tasks.classification.Classification
label_smoothing: 0.0  # share of each label that is spread over all classes
class_weights: null  # one weight for each class's loss, in the order of the classes
