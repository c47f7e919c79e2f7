# An image network from keras.applications, with a new last layer called logits.
_target_: runner.models.keras_application.keras_application
name: MobileNetV2
weights: null     # imagenet (downloaded by Keras), a file of weights without the top, or null
preprocess: auto  # apply the network's ImageNet preprocessing; auto: if weights are given, or if
                  # the network scales its own inputs; null: only if weights are given
size: null        # resize images to this side first; null: only enlarge those below 32 pixels
dropout: 0.2      # before the logits
options: {}       # more arguments for Keras, such as alpha
_space_:  # what a search tries if it is given no ranges
  dropout: interval(0, 0.5)
