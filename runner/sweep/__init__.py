"""Sweeps: propose configs, launch runs and read their folders. No TensorFlow is imported."""
