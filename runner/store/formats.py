"""The version that every stored format carries."""

from pathlib import Path

from runner.errors import ConfigError

FORMAT = 1


def require_known_format(version: object, file: Path | str) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise ConfigError(
            f"{file} has format {version}, and this trialrun reads up to {FORMAT}. Upgrade "
            "trialrun."
        )
