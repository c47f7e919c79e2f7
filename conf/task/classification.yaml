# One class per example. The loss is cross-entropy, and the metric is accuracy.
_target_: runner.tasks.classification.Classification
loss: null            # a Keras loss, by name or as {_target_: …}
metrics: []           # Keras metrics to add, such as [auc,f1]
label_smoothing: 0.0  # the fraction of each label's probability to spread over all classes
class_weights: null   # a list in class order, {CLASS: WEIGHT}, balanced or median
from_logits: null     # false: the model outputs probabilities; null: infer from its last activation
positive: null        # the class that precision and recall are about; null: the second of two
threshold: null       # predict that class above this probability, or a metric to maximise, such as f1
auc: null             # log the AUC if there are two classes; null: only with model=tabular
