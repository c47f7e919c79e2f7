# One of Keras's stock networks for images, with a new last layer called logits.
_target_: runner.models.keras_application.keras_application
name: MobileNetV2
weights: null     # imagenet (downloaded by Keras), a file of weights without the top, or null
preprocess: null  # as the network's ImageNet weights expect; null: if there are weights
size: null        # resize the images to this side first; null: only if they are below 32
dropout: 0.2      # before the logits
options: {}       # more arguments for Keras, such as alpha
