"""Train a run's config, or a sweep's best, on its training and validation data together."""

from argparse import ArgumentParser, Namespace

from runner.artifacts.references import best_run
from runner.cli.commands.common import add_changes, add_ref, config_for_new_run, folder_of
from runner.config.compose import Composer
from runner.config.config import Config
from runner.config.overrides import key_of, merged_words, parse_overrides
from runner.config.resuming import without_stale_pins
from runner.ensembles.refit import refit_overrides
from runner.run.early_data import check_data_early
from runner.run.launch import start
from runner.store import migrate
from runner.utils.terminal import warn

_REPLACED = ("id", "train.steps", "train.stop_at", "train.export_to")


def add_arguments(parser: ArgumentParser) -> None:
    add_ref(parser)
    add_changes(parser)


def execute(arguments: Namespace) -> int:
    source = best_run(folder_of(arguments))
    own, stored = refit_overrides(source), config_for_new_run(source)
    composer, tree = Composer(arguments.config_dir), stored.tree
    for words in (own, arguments.overrides):
        tree = composer.amend(tree, parse_overrides(words))
    config = without_stale_pins(stored, Config.new(tree))
    if not any(key_of(word).startswith("data") for word in arguments.overrides):
        data = check_data_early(stored.settings, source.split_codes())
        if data and not migrate.is_same_data(stored.settings.pinned.data_digest, data):
            warn(f"the data has changed since {source.ref}, so its test split is not that run's.")
    inherited = [word for word in source.result().overrides if key_of(word) not in _REPLACED]
    words = merged_words(inherited, [*own, *arguments.overrides])
    code = None if arguments.current_code else source.code
    return start(config, words, code=code, source=source.as_source_of("refit"))[1].exit_code
