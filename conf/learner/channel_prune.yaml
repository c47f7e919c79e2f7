# Removes whole channels and units before step 0, and then fine-tunes.
_target_: runner.learners.channel_prune.ChannelPrune
flops: 0.5     # the share to keep
by: magnitude  # or loss: each channel's effect on it
shares: [1.0]  # tilts what is kept, from the first layer to the last, within the same FLOPs
multiple: 4    # round the wider layers down to this
