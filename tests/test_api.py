"""`import trialrun`."""

import re

import pytest

import trialrun
from tests.harness import ROOT, TINY


@pytest.mark.slow
def test_runs_from_python_equal_the_command_line(project, monkeypatch, capfd):
    alone = project.train(*TINY)
    monkeypatch.chdir(project.path)
    settings = {"model.widths": [16], "train.steps": 60, "tracking.mode": "offline"}
    first = trialrun.run([*TINY, "tracking.mode=offline"])
    second = trialrun.run(settings | {"id": "1e3", "home": project.path / "it's here"})
    assert first.weights_sha256 == second.weights_sha256 == alone.digest
    assert (first.status, first.step, first.best.step) == (trialrun.Status.FINISHED, 60, 60)
    assert first.metrics["val/loss"] == first.best.value
    assert second.folder == project.path / "it's here/digits/1e3"
    assert capfd.readouterr().out == ""


def test_mistakes_raise_and_divergence_returns(project, monkeypatch):
    monkeypatch.chdir(project.path)
    with pytest.raises(trialrun.ConfigError, match=r"optimizer\.lr"):
        trialrun.run("optimizer.lrr=1")
    assert trialrun.run("optimizer=sgd optimizer.lr=1e6 tracking.mode=offline").status == "diverged"


def test_the_docs_list_exactly_what_is_public():
    listed = re.findall(r"^\| `(\w+)`", (ROOT / "docs/python.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(trialrun.__all__)


@pytest.mark.slow
def test_an_edited_module_is_imported_again(project, monkeypatch):
    monkeypatch.chdir(project.path)
    digests = set()
    for width in (4, 40):
        body = f"mlp(spec, widths=[{width}], activation='relu', dropout=0)"
        project.write(
            "edited.py",
            f"from runner.models.mlp import mlp\ndef net(spec, **unused): return {body}",
        )
        words = "model._target_=edited.net train.steps=2 tracking.mode=offline"
        digests.add(trialrun.run(words).weights_sha256)
    assert len(digests) == 2
