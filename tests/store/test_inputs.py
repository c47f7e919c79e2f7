"""The record of the files that a run's code names."""

import json

import numpy as np
import pytest

from runner.config.compose import Composer
from runner.config.config import single_run
from runner.store import inputs, kept_code, outgoing
from runner.store.folder import Folder
from runner.store.provenance import observe_provenance
from runner.usercode import user_code


@pytest.fixture
def start(project, monkeypatch):
    """Makes the folder of a run whose module has this text."""
    monkeypatch.chdir(project.path)

    def make(text):
        project.write("mine.py", text)
        config = single_run(Composer(), ["model=custom", "model._target_=mine.net", "id=one"])
        path = project.home / "digits/one"
        with Folder.create(
            path, config, [], observe_provenance(), lambda draft: kept_code.keep(draft, [config])
        ) as folder:
            return folder

    with user_code.importable():
        yield make


def test_a_file_with_a_secret_changes_with_its_other_values_only(project, start):
    def write(key, width):
        project.write("options.json", json.dumps({"api_key": f"sk-{key * 10}", "width": width}))

    write("a1B2", 8)
    folder = start("open('options.json')")
    assert outgoing.withheld(folder).files == {"options.json": None}
    write("c3D4e", 8)
    assert inputs.find_changed_inputs(folder) == []
    write("a1B2", 16)
    assert inputs.find_changed_inputs(folder) == ["options.json"]


def test_current_code_records_the_files_that_it_newly_names(project, start):
    project.write("a.txt", "a")
    project.write("b.txt", "b")
    folder = start("open('a.txt')")
    project.write("mine.py", "open('a.txt'), open('b.txt')")
    assert kept_code.replace(folder, [folder.config()])
    assert set(inputs.read(folder)) == {"a.txt", "b.txt"}


def test_a_file_becomes_an_output_only_by_being_changed(project, start):
    project.write("x.bin", "1234")
    log = project.write("log.txt", "old")
    folder = start("NAMES = 'x.bin', 'log.txt'")
    with inputs.noting_outputs(folder):
        assert np.memmap("x.bin").size == 4
        log.write_text("newer")
    assert set(inputs.read(folder)) == {"x.bin"}


def test_a_file_to_track_in_a_folder_named_outputs_is_the_users(project, monkeypatch):
    monkeypatch.chdir(project.path)
    project.write("outputs/vocab.txt", "a")
    config = single_run(Composer(), ["tracking.files=[outputs/vocab.txt]", "id=one"])
    with Folder.create(
        project.home / "digits/one",
        *(config, [], observe_provenance()),
        lambda draft: kept_code.keep(draft, [config]),
    ) as folder:
        assert "code/outputs/vocab.txt" in outgoing.files_of(folder)
