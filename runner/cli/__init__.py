"""The entry point: a bare first word that is no script is a subcommand. All else goes to Hydra."""

import atexit
import gc
import importlib
import os
import signal
import sys
from argparse import ArgumentParser
from contextlib import nullcontext
from itertools import takewhile
from pathlib import Path

from runner.core.signals import terminations
from runner.core.workload import find_declared
from runner.errors import ConfigError, did_you_mean
from runner.usercode.script_files import SUFFIXES
from runner.utils.environment import (
    default_home,
    fix_hash_order,
    keep_freed_memory,
    local_path,
    prepare_environment,
    program_name,
)
from runner.utils.exits import exiting
from runner.workers.pool import head_start

_OWN_COMMANDS = (
    *("ui", "runs", "show", "compare", "resume", "rerun", "sync", "delete", "postmortem"),
    *("evaluate", "predict", "export", "explain", "ensemble", "refit"),
)


def main() -> None:
    words = sys.argv[1:]
    first = words[0] if words else "-"
    if first in ("resume", "rerun", "refit") or any(word.endswith(SUFFIXES) for word in words):
        fix_hash_order()  # It may be a script's run, which must repeat.
    # Imports make millions of lasting objects, and by default the collector keeps going over them.
    gc.set_threshold(100_000, 10, 10)
    atexit.register(gc.freeze)
    keep_freed_memory()
    prepare_environment()
    # An orderly exit, so that no child is left behind. Training has a handler of its own.
    for termination in terminations():
        signal.signal(termination, lambda number, _: sys.exit(128 + number))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's & would have it ignored.
    with exiting():
        if not ("=" in first or first.startswith(("-", "~")) or first.endswith(SUFFIXES)):
            sys.exit(_subcommand(words[0], words[1:]))
        ours = takewhile(lambda word: word != "--", words)
        with head_start() if {"-m", "--multirun"} & set(ours) else nullcontext():
            from runner.cli import application

            application.main(words)


def find_commands() -> dict[str, str]:
    """The module of each subcommand, by its name."""
    own = {name: f"runner.cli.commands.{name}" for name in _OWN_COMMANDS}
    return own | find_declared("commands")


def _subcommand(name: str, words: list[str]) -> int:
    commands = find_commands()
    if name not in commands:
        hint = did_you_mean(name, [f"{name}.py"] if os.path.isfile(f"{name}.py") else commands)
        raise ConfigError(f"{name} is neither a command nor an override (KEY=VALUE). {hint}")
    from runner.store.home import Home

    command = importlib.import_module(commands[name])
    parser = ArgumentParser(f"{program_name()} {name}", description=command.__doc__)
    command.add_arguments(parser)
    parser.add_argument(
        "--home",
        type=lambda text: Home(Path(os.path.abspath(local_path("--home", text)))),
        default=str(default_home()),
        help="the folder that holds the runs (default: $TRIALRUN_HOME, else runs)",
    )
    return int(command.execute(parser.parse_intermixed_args(words)))
