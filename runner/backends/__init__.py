"""Where a run trains. A backend is made before TensorFlow's first op, which fixes its devices."""
