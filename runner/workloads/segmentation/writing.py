"""What `predict` writes for a model of masks: a PNG file for each image."""

import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import pandas as pd

from runner.cli.commands.common import writing_to
from runner.errors import ConfigError
from runner.serving.signature import Signature
from runner.utils.files import replacing
from runner.utils.terminal import format_count, say
from runner.workloads.segmentation.masks import as_image


def write_masks(
    frames: Iterable[pd.DataFrame],
    folder: Path | None,
    signature: Signature,
    check: Callable[[Iterable[Path]], None],
) -> None:
    """No mask enters the folder until `check` has passed the paths of them all."""
    if folder is None:
        raise ConfigError("This model predicts masks. Name a folder for them with --output.")
    with tempfile.TemporaryDirectory() as name:
        drafts: dict[Path, Path] = {}
        for row in (row for frame in frames for row in frame.to_dict("records")):
            source = Path(row.get("file", str(len(drafts))))
            if (file := folder / f"{source.stem}.png") in drafts:
                raise ConfigError(
                    f"The mask of {source} would overwrite {file}. Rename one of them."
                )
            drafts[file] = Path(name, file.name)
            as_image(row["prediction"], len(signature.classes)).save(drafts[file], "PNG")
        check(drafts)
        for file, draft in drafts.items():
            with writing_to(file), replacing(file) as scratch:
                shutil.copyfile(draft, scratch)
    say(f"Wrote {format_count(len(drafts), 'mask')} to {folder}.")
