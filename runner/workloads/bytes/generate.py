"""Write new files with a model that was trained on bytes."""

import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from runner.cli.commands.common import add_model, trained_model, writing_to
from runner.core.source import Array
from runner.errors import ConfigError
from runner.utils.randomness import generator
from runner.utils.terminal import format_count, print_result

if TYPE_CHECKING:
    from runner.artifacts.loading import Trained

_FILES_AT_A_TIME = 100
_SHORTEST, _LONGEST = 4, 10_000


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--count", type=int, default=10, help="how many files (default: 10)")
    parser.add_argument(
        "--output", type=Path, default="generated", metavar="DIR", help="default: generated"
    )
    parser.add_argument(
        "--top", type=int, default=4, help="draw from so many likeliest bytes (default: 4)"
    )
    parser.add_argument(
        "--temperature", type=float, default=1.0, help="lower is tamer (default: 1)"
    )
    parser.add_argument(
        "--prefix", type=os.fsencode, help="default: the first byte of a corpus file"
    )
    parser.add_argument("--length", type=int, help="in bytes (default: like the corpus's files)")
    parser.add_argument("--seed", type=int, default=0)


def execute(arguments: Namespace) -> int:
    for name in ("count", "top", "temperature", "length"):
        if (value := getattr(arguments, name)) is not None and not value > 0:
            raise ConfigError(f"--{name} {value} is not allowed. Give a number above 0.")
    if not 0 <= arguments.seed < 2**32:
        raise ConfigError(
            f"--seed {arguments.seed} is not allowed. Give one from 0 to {2**32 - 1}."
        )
    folder, stamp = arguments.output.expanduser(), int(time.time())
    while any(folder.glob(f"{stamp}_*")):  # An earlier call's files are never overwritten.
        stamp += 1
    with trained_model(arguments) as trained:
        for index, content in enumerate(_contents(trained, arguments)):
            file = folder / f"{stamp}_{index:08}"
            with writing_to(file):
                file.write_bytes(content)
    print_result(f"Wrote {format_count(arguments.count, 'file')} to {folder}.")
    return 0


def _contents(trained: "Trained", arguments: Namespace) -> Iterator[bytes]:
    from runner.workloads.bytes.generating import Generator, can_generate
    from runner.workloads.bytes.task import NextByte

    signature, model, prefix = trained.signature, trained.model, arguments.prefix or b""
    if signature.encoding["kind"] != "bytes" or model is None:
        raise ConfigError("generate needs a run, an archive or a Keras file of data=text.")
    if not can_generate(model):
        raise ConfigError("Only a recurrent model whose input has the shape [None] can generate.")
    task = NextByte(trained.spec, from_logits=signature.decoding["from_logits"])
    draw = Generator(model, model.weights, task.logits, arguments.top, arguments.temperature)
    for first in range(0, arguments.count, _FILES_AT_A_TIME):
        drawn = generator(arguments.seed, "files", first).choice(
            signature.encoding["files"], _FILES_AT_A_TIME
        )
        lengths = (
            np.full(len(drawn), arguments.length)
            if arguments.length
            else _clamp_sizes(drawn[:, 1]) + len(prefix)
        )
        rows = min(_FILES_AT_A_TIME, arguments.count - first)
        prompts = np.tile(list(prefix), (rows, 1)) if prefix else drawn[:rows, :1]
        made = draw(prompts.astype(np.int32), int(lengths[:rows].max()), (arguments.seed, first))
        yield from (
            bytes(row[:length].tolist()) for row, length in zip(made, lengths, strict=False)
        )


def _clamp_sizes(sizes: Array) -> Array:
    """To the middle half of them, so that one huge file does not decide how long it all takes."""
    low, high = np.percentile(sizes, [25, 75])
    low, high = max(low, _SHORTEST), min(high, _LONGEST)
    return np.asarray(np.minimum(np.maximum(sizes, low if low < high else _SHORTEST), high), int)
