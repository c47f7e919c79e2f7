"""`data=masks`: images with masks."""

from runner.workloads.segmentation.source import masks

__all__ = ["masks"]
