"""What the user's code has logged besides metrics: `logged.json`, and files in `logged/`."""

import json
from collections.abc import Mapping

from pydantic import BaseModel, Field

from runner.store.folder import Folder
from runner.utils.files import to_json
from runner.utils.redaction import redact_values

LOGGED_VALUES = "logged.json"
LOGGED_FILES = "logged"
REGISTERED = "registered"


class Version(BaseModel):
    """A model that the user's code has registered."""

    name: str
    place: str = Field(pattern=rf"^{REGISTERED}/\w+$")
    """Its own copy of the model's files, in `logged/`."""
    description: str | None
    tags: dict[str, str]
    aliases: list[str]
    stage: str


class Logged(BaseModel):
    parameters: dict[str, list[str]] = {}
    """Each one's different values in order, as a loop over folds gives them."""
    tags: dict[str, str] = {}
    versions: list[Version] = []

    @classmethod
    def read(cls, folder: Folder) -> "Logged":
        if not (folder.path / LOGGED_VALUES).exists():
            return cls()
        with folder.reading(LOGGED_VALUES) as text:
            return cls.model_validate(json.loads(text))

    def write(self, folder: Folder) -> None:
        folder.write_checksummed(LOGGED_VALUES, to_json(self.model_dump(), indent=2) + "\n")


def add_logged(folder: Folder, parameters: Mapping[str, str], tags: Mapping[str, str]) -> None:
    """Store parameters and tags without their secrets. A repeat changes nothing."""
    before = Logged.read(folder)
    after = before.model_copy(deep=True)
    after.tags |= redact_values(dict(tags))
    for key, value in redact_values(dict(parameters)).items():
        after.parameters[key] = list(dict.fromkeys([*before.parameters.get(key, []), value]))
    if after != before:
        after.write(folder)
