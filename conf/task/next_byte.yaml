# Predicts each byte from the ones before it. Each evaluation writes a sample to samples/.
_target_: runner.workloads.bytes.task.NextByte
sample_length: 200   # in bytes; 0: no samples
sample_top: 10       # top-k sampling: draw from this many most likely bytes
beside_truth: false  # also show the corpus's real continuation
from_logits: null    # false: the model outputs probabilities; null: infer from its last activation
