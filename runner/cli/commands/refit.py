"""Train a run's config, or a sweep's best, on its training and validation data together."""

import re
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from runner.artifacts.references import best_run
from runner.cli.commands.common import add_changes, add_ref, config_for_new_run, folder_of
from runner.config.compose import Composer
from runner.config.config import Config
from runner.config.overrides import key_of, merged_words, parse_overrides
from runner.config.resuming import without_stale_pins
from runner.ensembles.refit import (
    find_held_out,
    find_other_folds,
    refit_overrides,
    require_clear_winner,
)
from runner.run.launch import start
from runner.store.folder import Folder

_REPLACED = ("id", "train.steps", "train.stop_at", "train.export_to")
_CHOOSES_THE_SPLIT = re.compile(r"data(\.(_target_|\w*path|test_fraction|split_\w+|group|time))?")


def add_arguments(parser: ArgumentParser) -> None:
    add_ref(parser)
    add_changes(parser)


def execute(arguments: Namespace) -> int:
    source = best_run(named := folder_of(arguments))
    require_clear_winner(named, source)
    own = refit_overrides(source, find_other_folds(named, source))
    stored = config_for_new_run(source)
    composer, tree = Composer(arguments.config_dir), stored.tree
    for words in (own, arguments.overrides):
        tree = composer.amend(tree, parse_overrides(words))
    config = without_stale_pins(stored, Config.new(tree))
    inherited = [word for word in source.result().overrides if key_of(word) not in _REPLACED]
    words = merged_words(inherited, [*own, *arguments.overrides])
    code = None if arguments.current_code else source.code
    is_split_anew = any(_CHOOSES_THE_SPLIT.fullmatch(key_of(word)) for word in arguments.overrides)
    with tempfile.TemporaryDirectory() as scratch:
        split = Folder(Path(scratch))
        if not is_split_anew and (codes := find_held_out(source, code)) is not None:
            split.write_split_codes(codes)
        parent = source.as_source_of("refit")
        return start(config, words, code=code, source=parent, split_of=split)[1].exit_code
