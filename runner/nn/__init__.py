"""Helpers for Keras models, and faster forms of stock layers."""
