"""A network of one's own. Nothing in it needs trialrun, which only tells it the data's shapes."""

import keras


class Gate(keras.Layer):
    """Learns how much of each input to let through."""

    def build(self, shape):
        self.openness = self.add_weight(shape[-1:], "zeros", name="openness")

    def call(self, inputs):
        return inputs * keras.ops.sigmoid(self.openness)


def gated(spec, width: int, dropout: float = 0.0) -> keras.Model:
    inputs = keras.Input(spec.input_shape)
    x = keras.layers.Dense(width, "relu", name="hidden")(Gate(name="gate")(inputs))
    x = keras.layers.Dropout(dropout)(x)
    return keras.Model(inputs, keras.layers.Dense(spec.outputs, name="logits")(x))
