"""Predict from a table, texts, images or arrays, and write CSV in the input's order."""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from runner.artifacts.outputs import require_harmless
from runner.artifacts.references import Location
from runner.cli.commands.common import (
    add_force,
    add_format_options,
    add_model,
    model_of,
    open_trained,
    read_format_options,
    writing_to,
)
from runner.config.config import Config
from runner.core.workload import load_declared
from runner.errors import TrialrunError
from runner.utils.files import replacing
from runner.utils.spreadsheets import to_csv
from runner.utils.terminal import format_count, printable, say, warn

if TYPE_CHECKING:
    import pandas

_CHARACTERS_HELD_BACK = 1 << 20
_SECONDS_BETWEEN_MESSAGES = 5


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "input",
        nargs="+",
        metavar="INPUT",
        help="a table, lines of text, arrays, images or a folder",
    )
    parser.add_argument(
        "--output", type=Path, help="a file, or a folder for masks (default: stdout)"
    )
    add_force(parser)
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="copy this column to the output",
    )
    parser.add_argument(
        "--verbatim",
        action="store_true",
        help="do not put an apostrophe before text that a spreadsheet would run as a formula",
    )
    parser.add_argument(
        "--raw-pixels",
        action="store_true",
        help="give image files to a model that was trained on arrays, resized and from 0 to 255",
    )
    add_format_options(parser)


def execute(arguments: Namespace) -> int:
    output: Path | None = arguments.output and arguments.output.expanduser()
    stdout = sys.stdout.buffer  # While the model is open, sys.stdout is not the real one.
    location = model_of(arguments)
    with open_trained(location) as trained:
        from runner.serving.examples import with_raw_pixels
        from runner.serving.predicting import predict

        inputs = (Path(path).expanduser() for path in arguments.input)
        used: list[Location | Config] = [location, Config(trained.signature.settings), *inputs]
        if output:
            require_harmless([output], used)
        signature = (
            with_raw_pixels(trained.signature) if arguments.raw_pixels else trained.signature
        )
        stated = read_format_options(arguments)
        frames = _with_progress(
            frame
            for path in arguments.input
            for frame in predict(trained.network, signature, path, arguments.keep, warn, stated)
        )
        if write := load_declared("writers", signature.decoding["kind"]):
            check = partial(require_harmless, used=used, force=arguments.force)
            write(frames, output, signature, check)
            return 0
        chunks = (
            to_csv(_with_lists_as_json(frame), header=index == 0, verbatim=arguments.verbatim)
            for index, frame in enumerate(frames)
        )
        if output is None:
            _write(_with_start_held_back(chunks), stdout)
        else:
            with writing_to(output), replacing(output) as scratch, scratch.open("wb") as file:
                _write(chunks, file)
    return 0


def _with_lists_as_json(frame: "pandas.DataFrame") -> "pandas.DataFrame":
    for index, cell in enumerate(frame.iloc[0]):
        if isinstance(cell, list | np.ndarray):
            cells = (np.asarray(one).tolist() for one in frame.iloc[:, index])
            frame.isetitem(index, np.array(list(map(json.dumps, cells)), object))
    return frame


def _with_progress(frames: Iterable["pandas.DataFrame"]) -> Iterator["pandas.DataFrame"]:
    count, last_message = 0, time.monotonic()
    for frame in frames:
        yield frame
        count += len(frame)
        if time.monotonic() - last_message > _SECONDS_BETWEEN_MESSAGES:
            say(f"{format_count(count, 'prediction')} so far…")
            last_message = time.monotonic()


def _with_start_held_back(chunks: Iterator[str]) -> Iterator[str]:
    """So that a short input with a bad example prints nothing, rather than half an answer."""
    start, length = [], 0
    for chunk in chunks:
        start.append(chunk)
        length += len(chunk)
        if length >= _CHARACTERS_HELD_BACK:
            break
    yield "".join(start)
    try:
        yield from chunks
    except TrialrunError:
        warn("the predictions that were printed are incomplete.")
        raise


def _write(chunks: Iterable[str], file: IO[bytes]) -> None:
    for chunk in chunks:
        file.write((printable(chunk) if file.isatty() else chunk).encode(errors="surrogateescape"))
        file.flush()
