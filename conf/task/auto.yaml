# Chooses the task from the data's targets.
_target_: runner.tasks.auto.auto
loss: null            # a Keras loss, by name or as {_target_: …}; null: the task's default
metrics: []           # Keras metrics to add, such as [auc,f1]
label_smoothing: 0.0  # the fraction of each label's probability to spread over all classes
class_weights: null   # a list in class order, {CLASS: WEIGHT}, balanced or median
from_logits: null     # false: the model outputs probabilities; null: infer from its last activation
positive: null        # the class that precision and recall are about; null: the second of two
threshold: null       # predict that class above this probability, or a metric to maximise, such as f1
auc: null             # log the AUC if there are two classes; null: only with model=tabular
target_transform: null  # log: learn the logarithm of a skewed target, and predict in its own units
non_negative: null      # never predict below 0 if no target was; null: only with model=tabular
