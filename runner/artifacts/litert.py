"""LiteRT's converter, in a process of its own, since it can crash the one that it runs in."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from runner.errors import WeightsError
from runner.utils.environment import python_command
from runner.utils.terminal import log


def convert(saved_model: Path, output: Path, calibration: Path | None) -> None:
    """With `calibration`, an `.npz` file of inputs by name, weights and activations become int8."""
    paths = [str(path) for path in (saved_model, output, calibration) if path]
    done = subprocess.run(
        [*python_command(__name__), *paths], capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        log(done.stderr)
        cause = done.stdout.strip() or f"it crashed with code {done.returncode}"
        raise WeightsError(f"LiteRT cannot convert this model: {cause}. Try --format saved_model.")


def main() -> None:
    import tensorflow as tf

    saved_model, output, *calibration = sys.argv[1:]
    converter = tf.lite.TFLiteConverter.from_saved_model(saved_model, ["serving_default"])
    for file in calibration:
        inputs = dict(np.load(file))
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda inputs=inputs: (
            {name: values[None] for name, values in zip(inputs, example, strict=True)}
            for example in zip(*inputs.values(), strict=True)
        )
    try:
        Path(output).write_bytes(converter.convert())
    except Exception as error:
        print(" ".join(str(error).split())[-400:])
        sys.exit(1)
