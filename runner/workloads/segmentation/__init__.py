"""Segmentation: a class for each pixel, with masks as labels."""
