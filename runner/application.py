"""The Hydra application: all that is not a subcommand."""

import sys
from argparse import Namespace
from collections.abc import Sequence

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from hydra_plugins._trialrun import UserFoldersFirst
from runner.config.compose import CONFIG_NAME, CONFIG_PATH, HYDRA_VERSION, Composer, is_for_hydra
from runner.config.config import Config
from runner.config.overrides import Override, parse_overrides
from runner.config.tree import ABSENT, Tree, differences
from runner.errors import ConfigError
from runner.exits import exiting
from runner.redaction import redact_values


def main(words: Sequence[str]) -> None:
    flags = get_args_parser().parse_intermixed_args(words)
    composer = Composer(flags.config_dir, flags.config_name or CONFIG_NAME)
    if flags.config_path:
        raise ConfigError("--config-path would hide trialrun's own groups. Use --config-dir.")
    if flags.shell_completion:
        hydra_words, overrides, tree = flags.overrides, [], {}
    else:
        overrides = parse_overrides(flags.overrides)
        tree = composer.compose(overrides)
        hydra_words = _for_hydra(composer, overrides, tree, flags)
    typed = list(sys.argv)

    @hydra.main(CONFIG_PATH, CONFIG_NAME, HYDRA_VERSION)
    def application(_: DictConfig) -> None:
        from runner.run.launch import start

        sys.argv[:] = typed
        # Hydra would turn every error into exit code 1.
        with exiting():
            sys.exit(start(Config.new(tree), flags.overrides).result().exit_code)

    UserFoldersFirst.folders = composer.user_folders
    Plugins.instance().register(UserFoldersFirst)
    # Hydra reads `sys.argv`, and takes overrides only in one unbroken run.
    sys.argv[1:] = [*hydra_words, *(word for word in words if word not in flags.overrides)]
    application()


def _for_hydra(
    composer: Composer, overrides: list[Override], tree: Tree, flags: Namespace
) -> list[str]:
    """The overrides that Hydra is given. To print a config, it needs those that lead to `tree`."""
    choices, _ = composer.partition(overrides)
    words = [str(each) for each in [*choices, *filter(is_for_hydra, overrides)]]
    if flags.cfg or flags.info or flags.help:
        for key, _, value in differences(composer.as_hydra_composes(choices), redact_values(tree)):
            # Hydra cannot remove a key whose value is null.
            words += (
                [f"++{key}=0", f"~{key}"] if value is ABSENT else [str(Override(key, value, "++"))]
            )
    return words
