"""Predict from a table, images or arrays, and write CSV in the input's order."""

import shutil
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from runner.cli.commands.common import add_model, trained_model, writing_to
from runner.errors import ConfigError
from runner.utils.files import replacing
from runner.utils.terminal import counted, say, warn

if TYPE_CHECKING:
    import pandas


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "input", nargs="+", metavar="INPUT", help="a table, arrays, images or a folder"
    )
    parser.add_argument(
        "--output", type=Path, help="a file, or a folder for masks (default: stdout)"
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="copy this column to the output",
    )


def execute(arguments: Namespace) -> int:
    output: Path | None = arguments.output and arguments.output.expanduser()
    if output and any(Path(each).resolve() == output.resolve() for each in arguments.input):
        raise ConfigError(f"--output {output} would overwrite the input. Choose another.")
    # Spooled, so that a bad example late in the input leaves no half of an answer.
    with tempfile.TemporaryFile() as spool:
        with trained_model(arguments) as trained:
            from runner.serving.predicting import predict

            frames = (
                frame
                for each in arguments.input
                for frame in predict(trained.network, trained.signature, each, arguments.keep, warn)
            )
            if trained.signature.decoding["kind"] == "pixels":
                return _write_masks(frames, output, len(trained.signature.classes))
            for place, frame in enumerate(frames):
                text = frame.to_csv(index=False, header=not place)
                spool.write(text.encode(errors="surrogateescape"))
        spool.seek(0)
        if output is None:
            shutil.copyfileobj(spool, sys.stdout.buffer)
        else:
            with writing_to(output), replacing(output) as scratch, scratch.open("wb") as file:
                shutil.copyfileobj(spool, file)
    return 0


def _write_masks(frames: Iterable["pandas.DataFrame"], folder: Path | None, classes: int) -> int:
    from runner.datasets.masks import as_picture

    if folder is None:
        raise ConfigError("This model predicts masks. Name a folder for them with --output.")
    written: set[Path] = set()
    for row in (row for frame in frames for row in frame.to_dict("records")):
        source = Path(row.get("file", str(len(written))))
        file = folder / f"{source.stem}.png"
        if file in written or file.resolve() == source.resolve():
            raise ConfigError(f"The mask of {source} would overwrite {file}. Rename one of them.")
        with writing_to(file), replacing(file) as scratch:
            as_picture(row["prediction"], classes).save(scratch, "PNG")
        written.add(file)
    say(f"Wrote {counted(len(written), 'mask')} to {folder}.")
    return 0
