"""`debug=quick`: every stage of a run, once, in a folder that is then thrown away."""

import tempfile
from pathlib import Path

from runner.artifacts.networks import load_with_classes_of
from runner.core.signals import Signals
from runner.run.announcements import scores
from runner.run.build import Build
from runner.run.header import say_header
from runner.run.session import Session
from runner.store.folder import MODEL, Folder
from runner.store.provenance import observe_origin
from runner.store.result import Result
from runner.utils.terminal import say, say_rows


def try_quickly(built: Build) -> Result:
    say_header(built)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Signals() as signals,
        Folder.create(Path(scratch, "quick"), built.config, [], observe_origin()) as folder,
    ):
        result = Session(folder, built).run(signals)
        if not result.status.is_success:
            say(f"{result.status.capitalize()}: {result.reason}. Nothing was recorded.", "bold red")
            return result
        Session(folder, built)  # Taking up the folder loads its checkpoint.
        load_with_classes_of(built.trainer.engine.model, folder.path / MODEL)
    say("Training, evaluating, saving and loading all work. Nothing was recorded.", "bold green")
    say_rows(**scores(result))
    return result
