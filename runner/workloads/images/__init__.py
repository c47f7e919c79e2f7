"""Images: finding, decoding, scaling and augmenting them."""
