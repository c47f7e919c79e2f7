# The task that fits the data's kind of target.
_target_: runner.tasks.auto.auto
loss: null            # a Keras loss, by name or as {_target_: …}; null: the task's own
metrics: []           # Keras metrics to add, such as [auc,f1]
label_smoothing: 0.0  # share of each label that is spread over all classes
class_weights: null   # a list in the order of the classes, {CLASS: WEIGHT}, balanced or median
from_logits: null     # false: the model gives probabilities; null: as its last activation shows
