"""Segmentation: a class for each pixel, with masks as labels."""

from runner.core.workload import Workload

WORKLOAD = Workload(
    tasks={"pixels": "runner.workloads.segmentation.task.Segmentation"},
    decoders={"pixels": "runner.workloads.segmentation.predicting.MaskDecoder"},
    writers={"pixels": "runner.workloads.segmentation.writing.write_masks"},
    parts_read={"runner.data.masks.masks": ["**/images", "**/masks"]},
    requirements=["pillow"],
)
