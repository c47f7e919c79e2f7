"""A run's `histograms/` folder: a file for each step that has them, so a replay just overwrites."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.store.formats import FORMAT
from runner.utils.files import write_text

Stored = Mapping[str, Sequence[Any]]
"""Each tensor's lowest value, its highest, and the counts in equal bins between them."""


@dataclass(frozen=True)
class Histograms:
    folder: Path

    def write(self, step: int, histograms: Stored) -> None:
        self.folder.mkdir(exist_ok=True)
        text = json.dumps({"format": FORMAT, "tensors": histograms})
        write_text(self.folder / f"{step:08}.json", text)

    def read(self, up_to: int) -> Iterator[tuple[int, Stored]]:
        files = {int(file.stem): file for file in self.folder.glob("[0-9]*.json")}
        for step, file in sorted(files.items()):
            if step <= up_to:
                with suppress(ValueError, KeyError):  # A damaged file costs only its own step.
                    yield step, json.loads(file.read_bytes())["tensors"]
