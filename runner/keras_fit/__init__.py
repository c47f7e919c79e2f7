"""What Keras means by `compile` and `fit`: compiled losses, own steps and callbacks."""
