# Any number of classes for each example, given as columns of 0 and 1.
_target_: runner.tasks.multilabel.Multilabel
loss: null            # a Keras loss, by name or as {_target_: …}; null: binary cross-entropy
metrics: []           # Keras metrics to add, such as [auc,f1]
label_smoothing: 0.0  # the fraction of each label's probability to spread over all classes
class_weights: null   # a list in class order, {CLASS: WEIGHT}, balanced or median
threshold: null       # predict a label above this probability, or a metric to maximise, such as f1
from_logits: null     # false: the model outputs probabilities; null: infer from its last activation
