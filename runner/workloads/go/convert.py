"""Turn SGF files into Minigo's training examples."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from runner.cli.commands.common import writing_to
from runner.errors import ConfigError
from runner.utils.files import replacing
from runner.utils.terminal import capture_noise, warn


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("kind", choices=["sgf"])
    parser.add_argument(
        "input", nargs="+", type=Path, metavar="INPUT", help="files, folders or globs"
    )
    parser.add_argument(
        "--output", required=True, type=Path, metavar="DIR", help="a new or empty folder"
    )
    parser.add_argument("--size", type=int, help="of the board (default: the commonest)")


def execute(arguments: Namespace) -> int:
    from runner.datasets.paths import data_files

    output = arguments.output.expanduser().resolve()
    if output.is_file() or any(output.glob("*")):
        raise ConfigError(f"{output} is not empty. Name a new folder with --output.")
    files = data_files([path.expanduser() for path in arguments.input], [".sgf"])
    with capture_noise(), writing_to(output), replacing(output) as draft:
        from runner.workloads.go.converting import convert

        draft.mkdir()
        tally = convert(files, draft, arguments.size)
    for skipped in tally.skipped:
        warn(f"skipped {skipped}")
    print(tally)
    return 0
