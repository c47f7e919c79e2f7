# Each byte from those before it. With each evaluation, a sample is written to samples/.
_target_: runner.tasks.next_byte.NextByte
sample_length: 200   # bytes; 0: no samples
sample_top: 10       # draw from so many likeliest bytes
beside_truth: false  # show how the corpus really goes on
from_logits: null    # false: the model gives probabilities; null: as its last activation shows
