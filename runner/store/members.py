"""The trials that an ensemble averages. It keeps enough of each to outlive their sweep."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.config.config import Config
from runner.store.folder import ENSEMBLE, MEMBERS, SIGNATURE, Folder
from runner.store.formats import FORMAT, require_known_format
from runner.utils.files import to_json, write_text


@dataclass(frozen=True)
class Member:
    trial: int
    weight: float
    """Its share of the average."""
    config: Config
    signature: str
    """The text of its `signature.json`."""


def write_members(folder: Folder, members: Sequence[Member]) -> None:
    for member in members:
        (place := _place(folder, member.trial)).mkdir(parents=True)
        Folder(place).write_config(member.config)
        write_text(place / SIGNATURE, member.signature)
    listed = [{"trial": member.trial, "weight": member.weight} for member in members]
    folder.write_checksummed(ENSEMBLE, to_json({"format": FORMAT, "members": listed}, 2) + "\n")


def read_members(folder: Folder) -> list[Member]:
    with folder.reading(ENSEMBLE) as text:
        stored = json.loads(text)
        require_known_format(stored["format"], folder.path / ENSEMBLE)
        weights = {int(member["trial"]): float(member["weight"]) for member in stored["members"]}
    members = []
    for trial, weight in weights.items():
        kept = Folder(_place(folder, trial))
        with kept.reading(SIGNATURE) as signature:
            members.append(Member(trial, weight, kept.config(), signature))
    return members


def _place(folder: Folder, trial: int) -> Path:
    return folder.path / MEMBERS / str(trial)
