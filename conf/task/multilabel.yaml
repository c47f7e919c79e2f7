# Any number of classes for each example, given as columns of 0 and 1.
_target_: runner.tasks.multilabel.Multilabel
loss: null            # a Keras loss, by name or as {_target_: …}; null: binary cross-entropy
metrics: []           # Keras metrics to add, such as [auc,f1]
label_smoothing: 0.0
class_weights: null   # a list in the order of the classes, {CLASS: WEIGHT}, balanced or median
from_logits: null     # false: the model gives probabilities; null: as its last activation shows
