"""Reading a user's YAML for Hydra, which would misread some files and overlook others."""

import codecs
import re
from pathlib import Path

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.hydra_internals import FileConfigSource, parse_header, yaml_file_name
from runner.config.problems import OUR_CONF
from runner.config.tree import DEEPEST_NESTING
from runner.errors import ConfigError

LARGEST_FILE = 1 << 20
MOST_VALUES = 100_000
_REQUIRED_KEYS = {"_target_", "lr", "method", "mode"}


class UserYaml(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "user"

    def file(self, config_path: str) -> Path:
        file = Path(self.path, yaml_file_name(config_path.removesuffix(".yml")))
        return file if file.is_file() else file.with_suffix(".yml")

    def is_config(self, config_path: str) -> bool:
        return self.file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = super().list(config_path, results_filter)
        return sorted({name.removesuffix(".yml") for name in names})

    def load_config(self, config_path: str) -> ConfigResult:
        file = self.file(config_path)
        text = _read_text(file)
        try:
            _check_size(text, file)
            config, header = OmegaConf.create(text), parse_header(_directives(text))
        except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
            raise ConfigError(_describe_error(error, text, file)) from error
        except AssertionError:  # OmegaConf's answer to a lone number.
            raise ConfigError(f"{file} holds no settings. Write them as KEY: VALUE.") from None
        if not isinstance(config, DictConfig):
            raise ConfigError(f"{file} holds a list. Write settings as KEY: VALUE.")
        return ConfigResult(
            config=config, path=f"file://{self.path}", provider=self.provider, header=header
        )


class ProjectYaml(UserYaml):
    """The working folder's `conf/`, which nobody named, and which may be another program's."""

    @staticmethod
    def scheme() -> str:
        return "project"

    def is_config(self, config_path: str) -> bool:
        return super().is_config(config_path) and not self.why_passed_over(config_path)

    def why_passed_over(self, config_path: str) -> str | None:
        """Why a file that has the name of one of ours, or of Hydra's, does not replace it."""
        file, ours = self.file(config_path), OUR_CONF / yaml_file_name(config_path)
        is_hydras = re.fullmatch(r"hydra/(config|\w+/(default|none))(\.yaml)?", config_path)
        if not (file.is_file() and (ours.is_file() or is_hydras)):
            return None
        for primary in sorted(Path(self.path).glob("*.y*ml")):
            if not (OUR_CONF / f"{primary.stem}.yaml").is_file():
                return f"{primary.name} makes that folder another program's"
        try:
            own = set(self.load_config(config_path).config)
        except ConfigError:  # It is reported if the file is chosen.
            return None
        absent = (_REQUIRED_KEYS & set(OmegaConf.load(ours))) - own if ours.is_file() else ()
        return f"it has no {min(absent)}" if absent and "defaults" not in own else None


def _directives(text: str) -> str:
    """The line `# @package`, which Hydra overlooks below a comment or a `---`."""
    return "\n".join(re.findall(r"^#\s*@package .*", text, re.MULTILINE)[:1])


def _read_text(file: Path) -> str:
    """A file's text, without the byte-order mark that would hide a first line of `# @package`."""
    if file.stat().st_size > LARGEST_FILE:
        raise ConfigError(f"{file} is larger than {LARGEST_FILE >> 20} MB, the limit for a config.")
    content = file.read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeError:
        text = content.decode("cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _check_size(text: str, file: Path) -> None:
    """Count the values with every alias written out, without writing any out."""
    total = 0
    sizes: dict[str | None, int] = {}
    starts: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            starts.append((event.anchor, total))
            sizes[event.anchor] = MOST_VALUES  # An alias inside its own anchor has no end.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = starts.pop()
            sizes[anchor] = total - start
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if total > MOST_VALUES or len(starts) > DEEPEST_NESTING:
            raise ConfigError(
                f"{file} is beyond the limit for a config: {MOST_VALUES:,} values with its "
                f"aliases written out, nested {DEEPEST_NESTING} deep."
            )


def _describe_error(error: Exception, text: str, file: Path) -> str:
    mark = getattr(error, "problem_mark", None)
    cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
    if mark and "\t" in "".join(text.split("\n")[mark.line : mark.line + 1]):
        cause = "YAML does not allow a tab there. Use spaces"
    return f"{file}{f', line {mark.line + 1}' if mark else ''}: {cause}."
