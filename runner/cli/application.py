"""The Hydra application: every command line that is not a subcommand."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

import hydra
from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from hydra_plugins._trialrun import TrialrunSweeper, UserFoldersFirst
from runner.config.compose import CONFIG_NAME, CONFIG_PATH, HYDRA_VERSION, Composer, is_for_hydra
from runner.config.config import Config, single_run
from runner.config.dimensions import Swept
from runner.config.hydra_internals import get_args_parser, patch_for_command_line
from runner.config.overrides import Override, parse_overrides
from runner.config.script import PREFIX, take_script
from runner.config.tree import ABSENT, SPACE, assign, differences, select, without_spaces
from runner.errors import ConfigError
from runner.store.provenance import versions
from runner.utils.exits import exiting
from runner.utils.redaction import redact_values


def main(words: Sequence[str]) -> None:
    patch_for_command_line()
    script, words = take_script(words)
    if "--version" in words:  # Hydra would give its own alone.
        print(*(f"{name} {version}" for name, version in versions().items()), sep="\n")
        return
    parser = get_args_parser()
    if script and (unknown := parser.parse_known_intermixed_args(words)[1]):
        raise ConfigError(
            f"{unknown[0]} is no flag of trialrun's. Put the script's own arguments after --, "
            "or give its settings as script.NAME=VALUE."
        )
    flags = parser.parse_intermixed_args(words)
    if flags.config_path:
        raise ConfigError("--config-path would hide trialrun's own groups. Use --config-dir.")
    if flags.config_name and flags.config_name.removesuffix(".yaml") != CONFIG_NAME:
        raise ConfigError(
            "--config-name is not supported: trialrun has its own primary config. Put your "
            "settings in a preset, conf/experiment/NAME.yaml, and choose it with experiment=NAME."
        )
    composer = Composer(flags.config_dir, script)
    with composer.naming_files():
        _start(composer, flags, words)


def _start(composer: Composer, flags: Namespace, words: Sequence[str]) -> None:
    hydra_words = flags.overrides if flags.shell_completion else list(_for_hydra(composer, flags))
    typed = list(sys.argv)
    # Before Hydra composes twice more, so that a mistake is answered at once.
    only_prints = (
        flags.cfg or flags.info or flags.help or flags.hydra_help or flags.shell_completion
    )
    config = None if only_prints or flags.multirun else single_run(composer, flags.overrides)

    @hydra.main(CONFIG_PATH, CONFIG_NAME, HYDRA_VERSION)
    def application(_: DictConfig) -> None:
        sys.argv[:] = typed
        UserFoldersFirst.paths = ()  # They are not for a script's own Hydra.
        with exiting(), composer.naming_files():  # Hydra would turn every error into exit code 1.
            sys.exit(_run(config, flags.overrides) if config else _sweep(composer, flags.overrides))

    UserFoldersFirst.paths = [source.full_path() for source in composer.user_sources]
    for plugin in (UserFoldersFirst, TrialrunSweeper):
        Plugins.instance().register(plugin)
    # Hydra reads `sys.argv`, and takes overrides only in one unbroken run.
    sys.argv[1:] = [*hydra_words, *(word for word in words if word not in flags.overrides)]
    application()


def _run(config: Config, words: Sequence[str]) -> int:
    from runner.run.launch import start

    return start(config, words)[1].exit_code


def _sweep(composer: Composer, words: Sequence[str]) -> int:
    from runner.sweep.driver import start

    folder = start(composer, words)
    return folder.result().exit_code if folder else 0


def _for_hydra(composer: Composer, flags: Namespace) -> Iterator[str]:
    """The overrides that Hydra is given. To print a config, it also needs our rules spelt out."""
    overrides = parse_overrides(flags.overrides, sweeping=flags.multirun)
    fixed = [override for override in overrides if not isinstance(override.value, Swept)]
    choices, _ = composer.partition(fixed)
    choices = [choice for choice in choices if not choice.key.startswith(PREFIX)]
    plain = composer.as_hydra_composes(choices)
    hydras = list(filter(is_for_hydra, overrides))
    for override in hydras:
        if override.key in ("hydra/sweeper", "hydra.mode") or isinstance(override.value, Swept):
            raise ConfigError(
                f"{override} is not supported. Use -m, with sweep=grid, random or tpe."
            )
    if hydras:
        composer.hydras_own([*choices, *hydras])  # Hydra would report a mistake with exit code 1.
    yield from map(str, [*choices, *hydras])
    if flags.cfg or flags.info or flags.help:
        shown = assign(composer.compose(fixed), "pinned", ABSENT)
        yield from (
            f"~{key}.{SPACE}" for key in plain if isinstance(select(plain[key], SPACE), dict)
        )
        for key, _, value in differences(without_spaces(plain), redact_values(shown)):
            if value is ABSENT:  # Hydra cannot remove a key whose value is null.
                yield from (f"++{key}=0", f"~{key}")
            else:
                yield str(Override(key, value, "++"))
