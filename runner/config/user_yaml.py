"""Reading a user's YAML for Hydra, which would misread some files and overlook others."""

import codecs
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from runner.errors import ConfigError

LARGEST_FILE = 1 << 20
MOST_VALUES = 100_000
DEEPEST_NESTING = 50


class UsersYaml(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "user"

    def _file(self, config_path: str) -> Path:
        file = Path(self.path, self._normalize_file_name(config_path.removesuffix(".yml")))
        return file if file.is_file() else file.with_suffix(".yml")

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = super().list(config_path, results_filter)
        return sorted({name.removesuffix(".yml") for name in names})

    def load_config(self, config_path: str) -> ConfigResult:
        text = _text(file := self._file(config_path))
        _require_modest(text, file)
        return ConfigResult(
            config=OmegaConf.create(text),
            path=f"file://{self.path}",
            provider=self.provider,
            header=self._get_header_dict(text),
        )


def _text(file: Path) -> str:
    """Without a byte-order mark, which would silently undo a first line of `# @package`."""
    if file.stat().st_size > LARGEST_FILE:
        raise ConfigError(f"{file} is larger than {LARGEST_FILE >> 20} MB, the limit for a config.")
    content = file.read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeError:
        text = content.decode("cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _require_modest(text: str, file: Path) -> None:
    """Count the values with every alias written out, without writing any out."""
    total = 0
    sizes: dict[str | None, int] = {}
    starts: list[tuple[str | None, int]] = []
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                starts.append((event.anchor, total))
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, start = starts.pop()
                sizes[anchor] = total - start
            total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if total > MOST_VALUES or len(starts) > DEEPEST_NESTING:
                raise ConfigError(
                    f"{file} is beyond the limit for a config: {MOST_VALUES:,} values with its "
                    f"aliases written out, nested {DEEPEST_NESTING} deep."
                )
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", error)
        if mark and "\t" in text.split("\n")[mark.line]:
            cause = "YAML does not allow a tab there. Use spaces"
        raise ConfigError(f"{file}{place}: {cause}.") from error


SourcesRegistry.instance().register(UsersYaml)
