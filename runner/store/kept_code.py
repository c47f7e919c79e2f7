"""A folder's `code/`: storing the user's code, comparing it with the present, and replacing it."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.config.config import Config
from runner.config.tree import flatten
from runner.store import inputs, outgoing
from runner.store.folder import DIFF, RECORDS, Folder
from runner.store.provenance import uncommitted_diff
from runner.usercode import user_code, user_files
from runner.utils.redaction import redact_values
from runner.utils.terminal import say, warn


def keep(folder: Folder, configs: Sequence[Config]) -> None:
    """Store the code that the configs name, its uncommitted changes, and a record of its files."""
    user_code.snapshot([config.tree for config in configs], folder.code)
    choices = {
        f"{group}/{option}"
        for config in configs
        for group, option in config.tree["choices"].items()
    }
    if diff := uncommitted_diff(folder.code, choices):
        (folder.path / DIFF).touch(0o600)
        (folder.path / DIFF).write_text(diff, "utf-8")
    for pattern in configs[0].tree["tracking"]["files"]:
        _keep_listed(folder, pattern)
    inputs.record(folder, configs)
    withheld = outgoing.withheld(folder)
    secrets = list(_secret_settings(configs[0]))
    for name, lines in sorted(withheld.secrets.items()):
        secrets.append(f"{name} (line {', '.join(map(str, lines))})")
    if secrets:
        say(f"Secrets are withheld from MLflow: {', '.join(secrets)}.")


def _keep_listed(folder: Folder, pattern: str) -> None:
    """Keep the files of one entry of `tracking.files` with the code."""
    for file in user_files.matching(Path(), pattern):
        is_in_the_home = file.absolute().is_relative_to(folder.path.parent.parent)
        if not (is_in_the_home or (folder.code / file).exists()):
            user_files.copy(file, folder.code / file)
    if not (user_files.matching(folder.code, pattern) or Path(pattern).parts[0] in RECORDS):
        warn(f"tracking.files has {pattern}, which names no file in the working folder.")


def _secret_settings(config: Config) -> Iterator[str]:
    masked = flatten(redact_values(config.tree))
    return (key for key, value in flatten(config.tree).items() if masked[key] != value)


def find_edited(folder: Folder, configs: Sequence[Config]) -> list[str]:
    """The kept files and passed objects that differ from the present ones, other than outputs."""
    names = user_code.edited_since([config.tree for config in configs], folder.code)
    outputs = inputs.outputs(folder)
    return [name for name in names if name not in outputs]


def changed_packages(folder: Folder) -> list[str]:
    """The imported modules that have changed, of those of which the run has only a digest."""
    kept = {entry.stem for entry in folder.code.glob("*")}
    return [
        module
        for module, first in folder.provenance().modules.items()
        if module.partition(".")[0] not in kept
        and user_code.module_digest(module) not in (None, first)
    ]


def replace(folder: Folder, configs: Sequence[Config]) -> bool:
    """Take the user's code as it is now, keep what it replaces, and say whether they differ."""
    files = [*folder.code.rglob("*.py"), *user_files.kept_in(folder.code)]
    earlier = {file: file.read_bytes() for file in files}
    is_edited = bool(find_edited(folder, configs))
    user_code.snapshot([config.tree for config in configs], folder.code, overwrite=True)
    archive = folder.path / f"code-until-{time.strftime('%Y%m%d-%H%M%S')}"
    for file, content in earlier.items():
        if not file.exists() or file.read_bytes() != content:
            kept = archive / file.relative_to(folder.code)
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.touch(0o600)
            kept.write_bytes(content)
    if has_changed := is_edited or bool(inputs.find_changed_inputs(folder)):
        inputs.record(folder, configs)
    return has_changed
