"""Pick a sweep's trials by their validation predictions, and average them in a new run."""

from argparse import ArgumentParser, Namespace

from runner.cli.commands.common import add_ref, config_for_new_run, count, folder_of
from runner.config.compose import Composer
from runner.config.config import Config
from runner.config.overrides import key_of, parse_overrides
from runner.config.tree import is_under
from runner.ensembles.launch import find_candidates, make_ensemble
from runner.errors import ConfigError, raise_all
from runner.store.folder import SweepFolder

_MAY_CHANGE = ("id", "name", "tracking", "train.export_to", "train.export_format")


def add_arguments(parser: ArgumentParser) -> None:
    add_ref(parser)
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help=f"any of: {', '.join(_MAY_CHANGE)}"
    )
    parser.add_argument(
        "--size", type=count, default=25, help="the most picks, with repeats (default: 25)"
    )
    parser.add_argument(
        "--candidates", type=count, default=30, help="pick from this many of the best (default: 30)"
    )


def execute(arguments: Namespace) -> int:
    raise_all(
        f"{word} would have no effect, since an ensemble trains nothing. It takes: "
        f"{', '.join(_MAY_CHANGE)}."
        for word in arguments.overrides
        if not is_under(key_of(word), *_MAY_CHANGE)
    )
    sweep = folder_of(arguments)
    if not isinstance(sweep, SweepFolder):
        fix = f"Name its sweep, {sweep.sweep.ref}." if sweep.sweep else "Start one with -m."
        raise ConfigError(f"{sweep.ref} is one run, and an ensemble is made from a sweep. {fix}")
    pool = find_candidates(sweep, arguments.candidates)
    tree = Composer().amend(
        config_for_new_run(pool[0][0]).tree, parse_overrides(arguments.overrides)
    )
    make_ensemble(sweep, pool, Config.new(tree), arguments.overrides, arguments.size)
    return 0
