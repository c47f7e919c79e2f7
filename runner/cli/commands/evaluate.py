"""Score a trained model on a split of its data, or on other labelled data."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from runner.cli.commands.common import (
    add_format_options,
    add_json,
    add_model,
    read_format_options,
    trained_model,
)
from runner.core.source import SPLITS, Split
from runner.errors import ConfigError
from runner.utils.files import to_json
from runner.utils.terminal import number, print_result


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--split", choices=SPLITS, help="default: test, or val if there is none")
    parser.add_argument(
        "--data", type=Path, metavar="PATH", help="other labelled data, to score whole"
    )
    add_json(parser)
    add_format_options(parser)


def execute(arguments: Namespace) -> int:
    if arguments.data and arguments.split:
        raise ConfigError("--data is scored whole. Leave out --split.")
    if (stated := read_format_options(arguments)) and not arguments.data:
        raise ConfigError("A table's format is stated only for --data. Add that, or leave it out.")
    with trained_model(arguments) as trained:
        from runner.artifacts.scoring import Evaluator

        evaluator = Evaluator.of(
            trained, other=arguments.data, table_format=stated, trust=arguments.trust
        )
        split: Split = arguments.split or evaluator.held_out
        scores = evaluator.score(trained, split)
    metrics = {f"{split}/{name}": value for name, value in scores.items()}
    examples = evaluator.count(split)
    if arguments.json:
        print(to_json({"split": split, "examples": examples, "metrics": metrics}, 2))
        return 0
    rows = {"examples": f"{examples:,}"} | {name: number(value) for name, value in metrics.items()}
    width = max(map(len, rows))
    for name, text in rows.items():
        print_result(f"{name:<{width}}  {text}")
    return 0
