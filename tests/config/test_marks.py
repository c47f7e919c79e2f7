"""A setting's properties follow from the marks on its field, and Hydra is left as it was found."""

import subprocess
import sys
from typing import Annotated

import pytest

from runner.config.compose import Composer
from runner.config.config import Config, single_run
from runner.config.marks import Mark, declared_marks
from runner.config.overrides import parse_overrides
from runner.config.resuming import changed_keys
from runner.config.settings import Section
from runner.config.stored import foreign_code
from runner.config.tree import ABSENT
from runner.store import migrate


def test_one_declaration_marks_a_setting():
    class Inner(Section):
        note: Annotated[str | None, Mark.TEXT, Mark.RESUMABLE]

    class Outer(Section):
        inner: Inner | None

    assert list(declared_marks(Outer)) == [
        ("inner.note", Mark.TEXT),
        ("inner.note", Mark.RESUMABLE),
    ]


def test_a_mark_that_would_be_overlooked_is_an_error():
    class Misplaced(Section):
        note: Annotated[str, Mark.TEXT] | None

    with pytest.raises(TypeError, match="note must be"):
        list(declared_marks(Misplaced))


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("tracking.register=007", "007"),
        ("tracking.tags.a=1e3", "1e3"),
        ("tracking.tags={a:1}", {"a": 1}),
        ("data.target=007", "007"),
        ("data.drop=[a,b]", ["a", "b"]),
        ("model.vocabulary_path=1", "1"),
        ("train.steps=7", 7),
    ],
)
def test_marked_settings_are_read_as_text(word, value):
    assert parse_overrides([word])[0].value == value


def test_a_run_from_before_fast_paths_sees_no_change_and_can_turn_them_off():
    composer = Composer()
    today = single_run(composer, []).with_values({"backend.fast_paths": True})
    old = Config(
        migrate.config(today.with_values({"backend.fast_paths": ABSENT}).tree, lambda: None)
    )
    assert changed_keys(old, today.with_values({"pinned": old.tree["pinned"]})) == []
    amended = Config(composer.amend(old.tree, parse_overrides(["backend.fast_paths=false"])))
    assert changed_keys(old, amended) == ["backend.fast_paths"]
    assert not amended.settings.backend.fast_paths


def test_a_setting_that_names_a_module_is_foreign_code():
    assert foreign_code([{"env": "CartPole-v1"}]) == []
    assert foreign_code([{"data": {"env": "theirs:Maze-v0"}}]) == ["the module in data.env"]


def _python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_composing_from_python_leaves_hydra_unpatched():
    done = _python(
        "from hydra import version\n"
        "from hydra._internal.sources_registry import SourcesRegistry\n"
        "from hydra.core.config_store import ConfigStore\n"
        "version.setbase('1.2')\n"
        "import trialrun\n"
        "from runner.config.compose import Composer\n"
        "Composer().compose([])\n"
        "print(version.getbase(), hasattr(ConfigStore, '__deepcopy__'),\n"
        "      'user' in SourcesRegistry.instance().types)"
    )
    assert done.stdout.split() == ["1.2", "False", "False"], done.stderr


def test_a_hydra_without_a_private_part_is_refused_by_its_version():
    import hydra

    done = _python(
        "import hydra._internal.utils as utils; del utils.get_args_parser\n"
        "import runner.config.hydra_internals"
    )
    assert f"does not work with Hydra {hydra.__version__}" in done.stderr
