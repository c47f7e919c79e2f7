"""Seeing inside a run: pictures, TensorBoard, debugging modes and the post-mortem."""
