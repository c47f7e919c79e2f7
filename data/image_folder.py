"""`data=image_folder`: images in folders."""

from runner.workloads.images.source import image_folder

__all__ = ["image_folder"]
