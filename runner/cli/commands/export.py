"""Write a trained model in a format for serving or sharing, then load it again and score it."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from runner.artifacts.formats import SUFFIXES, format_of, require_free
from runner.cli.commands.common import add_json, add_model, model_of, open_trained, writing_to
from runner.config.config import Config
from runner.utils.files import to_json
from runner.utils.terminal import number, print_result, readable_path


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--format", choices=SUFFIXES, help="default: as the output's name says")
    parser.add_argument(
        "--output", type=Path, metavar="PATH", help="default: in the working folder"
    )
    parser.add_argument(
        "--data", type=Path, metavar="PATH", help="labelled data to score and calibrate it on"
    )
    add_json(parser)


def execute(arguments: Namespace) -> int:
    output: Path | None = arguments.output and arguments.output.expanduser()
    format = arguments.format or (format_of(output) if output else "archive")
    location = model_of(arguments)
    with open_trained(location) as trained:
        from runner.artifacts.exporting import destination, export

        output = destination(trained, format, output)
        require_free(output, format, location, Config(trained.signature.settings))
        with writing_to(output):
            done = export(trained, format, output, data=arguments.data, trust=arguments.trust)
    if arguments.json:
        print(to_json(asdict(done), 2))
        return 0
    print_result(f"{readable_path(done.output.absolute())} ({done.format})")
    print(f"  size     {done.bytes:,} bytes")
    if done.latency_ms is not None:
        print(f"  latency  {number(done.latency_ms)} ms for one example")
    if done.before is not None and done.after is not None:
        change = f"{number(done.after - done.before, 2, '+')} from {number(done.before)}"
        print_result(f"  score    {done.metric} {number(done.after)} ({change})")
    return 0
