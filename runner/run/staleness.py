"""Checking that a finished run or sweep still matches the code and data that its command names.

The code is compared with the stored copy, the files that it names with `store.inputs`, and the
starting weights with a record kept here. Whoever opens the data compares its pinned digest.
"""

import importlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from runner.artifacts.references import InRun, locate_weights
from runner.config.config import Config
from runner.config.settings import REFERENCES
from runner.errors import ConfigError, TrialrunError
from runner.run.exactness import environment_digest
from runner.store import inputs, kept_code
from runner.store.folder import Folder
from runner.usercode import user_code
from runner.utils.redaction import redact

_WEIGHTS = "starting_weights.json"


def stale_error(folder: Folder, change: str) -> ConfigError:
    return ConfigError(
        f"{folder.ref} has already ended, and its result is out of date: {change.rstrip('.')}. "
        f"To train again, choose another id. To see the old result: trialrun show {folder.ref}"
    )


def keep_inputs(folder: Folder, configs: Sequence[Config]) -> None:
    """Give a new folder the user's code, and the records of its files and its starting weights."""
    kept_code.keep(folder, configs)
    record = {
        name: inputs.Input.of(str(found)).model_dump() if isinstance(found, Path) else found
        for name, found in _find_weights(configs).items()
    }
    if record:
        folder.write_checksummed(_WEIGHTS, json.dumps(record))


def require_same_inputs(folder: Folder, configs: Sequence[Config], runs: Sequence[Folder]) -> None:
    """Raise if the code, a file that it reads or the starting weights have changed.

    `runs` are the folder itself, or a sweep's trials.
    """
    changed = kept_code.find_edited(folder, configs)
    if not inputs.has_record(folder):  # Then only its time tells that the run wrote a file.
        changed = [name for name in changed if not _was_written_by(folder, Path(name))]
    changed += inputs.find_changed_inputs(folder)
    changed += _changed_weights(folder, configs)
    if user_code.is_named_in([config.tree for config in configs]):
        for run in runs:
            changed += _changed_packages(run)
    if runs and _has_other_environment(runs[0].config()):
        changed.append("a setting that comes from the environment")
    if names := list(dict.fromkeys(changed)):
        verb = "has" if len(names) == 1 else "have"
        raise stale_error(folder, f"{', '.join(names)} {verb} changed")


def _was_written_by(folder: Folder, file: Path) -> bool:
    if file.suffix == ".py" or not file.is_file():
        return False
    result = folder.result()
    return result.created <= file.stat().st_mtime <= result.updated


def _has_other_environment(config: Config) -> bool:
    return config.settings.pinned.environment not in (None, environment_digest(config))


def _changed_packages(run: Folder) -> list[str]:
    """Only an imported module has a digest, so the installed ones are imported first."""
    kept = {entry.stem for entry in run.code.glob("*")}
    for module in run.provenance().modules:
        if module.partition(".")[0] not in kept:
            with suppress(ImportError):
                importlib.import_module(module)
    return kept_code.changed_packages(run)


def _changed_weights(folder: Folder, configs: Sequence[Config]) -> Iterator[str]:
    if not (folder.path / _WEIGHTS).exists():
        return
    with folder.reading(_WEIGHTS) as text:
        record = dict(json.loads(text))
    for name, found in _find_weights(configs).items():
        recorded = record.get(name, found)
        if isinstance(recorded, dict):
            if inputs.Input(**recorded).differs_from(str(found)):
                yield name
        elif recorded != found:
            yield name


def _find_weights(configs: Sequence[Config]) -> dict[str, Path | str]:
    """The teachers and starting weights that can be found: a path, or a run's weights' digest."""
    named = {(key, config.value(key)): config for config in configs for key in REFERENCES}
    weights: dict[str, Path | str] = {}
    for (key, ref), config in named.items():
        if not ref:
            continue
        with suppress(TrialrunError):
            name, found = redact(f"{key}={ref}"), locate_weights(config.settings, key)
            if not isinstance(found, InRun):
                weights[name] = found
            elif digest := found.folder.result().weights_sha256:
                weights[name] = digest
    return weights
