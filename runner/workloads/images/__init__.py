"""Images: finding, decoding, scaling and augmenting them."""

from runner.core.workload import Workload

WORKLOAD = Workload(
    encoders={"images": "runner.workloads.images.predicting.ImageEncoder"},
    readers={"pixels": "runner.workloads.images.predicting.read_pixels"},
    requirements=["pillow"],
)
