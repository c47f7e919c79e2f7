"""The single runs that are timed. Every side trains with Adam at 1e-3, on the same batches."""

from typing import NamedTuple


class Work(NamedTuple):
    words: tuple[str, ...]
    steps: int
    steps_per_execution: tuple[int, ...]
    """What is worth trying for `fit`."""


PARTS = 2
"""A clock starts once the first of so many parts is done, so that no side pays for its start."""
WORKS = {
    "mlp": Work(("model.widths=[64]",), 40_000, (100, 1000)),
    "convnet": Work(("data=fashion_mnist", "model=convnet"), 640, (1, 20)),
    "dual_net": Work(("data=go", "model=dual_net"), 640, (1, 20)),
    "byte_gru": Work(
        ("data=text", "data.length=30", "model=byte_gru", "model.width=128", "model.layers=2"),
        400,
        (1, 20),
    ),
}
