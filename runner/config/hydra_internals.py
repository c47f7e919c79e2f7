"""Every use of Hydra's private API. If a part is missing, importing this module says so."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode

from runner.errors import TrialrunError

__all__ = ["Callbacks", "FileConfigSource", "get_args_parser"]

try:
    from hydra._internal.callbacks import Callbacks
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.core_plugins.file_config_source import FileConfigSource
    from hydra._internal.hydra import Hydra
    from hydra._internal.utils import create_config_search_path, get_args_parser
    from hydra.version import VersionBase, setbase

    plain_value = Override._convert_value
    parse_header = ConfigSource._get_header_dict
    yaml_file_name = ConfigSource._normalize_file_name
    _VALUE_FIELD = Override.__dataclass_fields__["_value"].name
except (ImportError, AttributeError, KeyError) as error:
    raise TrialrunError(
        f"trialrun does not work with Hydra {hydra.__version__} ({error}). "
        "Install a version that it supports: pip install 'hydra-core>=1.3.8,<1.4'"
    ) from error


def config_loader(config_path: str, paths_before: Sequence[str]) -> ConfigLoader:
    """A loader of our own, which leaves Hydra's global one to the program that imported us."""
    search_path = create_config_search_path(config_path)
    for path in reversed(paths_before):
        search_path.prepend("user", path)
    return ConfigLoaderImpl(search_path)


def composed_files(
    loader: ConfigLoader, config_name: str, words: Sequence[str]
) -> Iterator[tuple[ResultDefault, ConfigResult]]:
    """Each YAML file that goes into a composition, with the place that it is put at."""
    repository = cast(ConfigLoaderImpl, loader).repository
    for default in loader.compute_defaults_list(config_name, list(words), RunMode.RUN).defaults:
        path = default.config_path or "hydra/"
        if not path.startswith("hydra/") and (file := repository.load_config(path)):
            yield default, file


@contextmanager
def version_base(version: str) -> Iterator[None]:
    """Set Hydra's global `version_base` for a while. The program that imported us has its own."""
    state = VersionBase.instance()
    earlier = state.version_base
    setbase(version)
    try:
        yield
    finally:
        state.version_base = earlier


def sweep_of(override: Override) -> Any:
    """The sweep that an override describes. Hydra's `value()` would list a range in full."""
    return getattr(override, _VALUE_FIELD)


def patch_for_command_line() -> None:
    """Save a quarter of a second at each start. Call it only in a process that is all ours."""
    # Whenever Hydra lists a group it copies this singleton, with every launcher's schema in it.
    # That is needless, because the store hands out copies.
    ConfigStore.__deepcopy__ = lambda store, _: store  # type: ignore[attr-defined]
    # Only -m starts a sweep. Hydra would compose the whole config again to look for `hydra.mode`.
    if hasattr(Hydra, "get_mode"):
        Hydra.get_mode = lambda *_, **__: None  # type: ignore[method-assign]
