"""From raw input to a model's tensors, and from its outputs to predictions.

Training and prediction share this code, and a copy of it goes into every logged MLflow model.
"""
