"""A working folder whose `conf/` is another program's, and errors in the user's own YAML."""

import pytest

import trialrun
from runner.config.compose import Composer
from runner.config.config import single_run

THEIR_ADAM = "_target_: keras.optimizers.Adam\nlearning_rate: 0.02\n"


@pytest.fixture(autouse=True)
def _in_project(project, monkeypatch):
    monkeypatch.chdir(project.path)


def compose(*words):
    return single_run(Composer(), words).settings


def test_a_namesake_replaces_our_option_only_if_it_is_one(project, capfd):
    project.write("conf/optimizer/adam.yaml", THEIR_ADAM)
    assert (compose().optimizer.lr, compose().pinned.given) == (1e-3, [])
    assert compose("optimizer.lr=0.5").optimizer.lr == 0.5
    assert "conf/optimizer/adam is not used, since it has no lr" in capfd.readouterr().err
    project.write("conf/optimizer/adam.yaml", THEIR_ADAM.replace("learning_rate", "lr"))
    assert compose().optimizer.lr == 0.02


def test_beside_a_primary_config_files_only_add_options(project):
    project.write("conf/config.yaml", "defaults: [callbacks: early]")
    project.write("conf/callbacks/early.yaml", "- _target_: keras.callbacks.EarlyStopping")
    project.write("conf/optimizer/adam.yaml", "_target_: torch.optim.Adam\nlr: 0.02")
    project.write("conf/hydra/output/default.yaml", "- 1")
    project.write("conf/optimizer/mine.yaml", "_target_: keras.optimizers.SGD\nlr: 0.25")
    assert compose().optimizer.target == "keras.optimizers.Adam"
    assert compose("optimizer=mine").optimizer.lr == 0.25
    assert "torch" not in project("--cfg", "job").out
    assert "--config-name is not supported" in project("--config-name", "config", code=2).err
    with pytest.raises(trialrun.ConfigError, match=r"early\.yaml holds a list"):
        compose("+callbacks=early")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("optimizer/mine", THEIR_ADAM),
        ("optimizer/mine", "_target_: keras.optimizers.SGD\nlr: ${base.rate}"),
        ("experiment/mine", "# @package _global_\ntrain: {epocs: 9}"),
        ("experiment/mine", "# @package _global_\ntrainer: {epochs: 9}"),
        ("experiment/mine", "train: {epochs: 9}"),
        ("experiment/mine", "defaults: [override /model: absent]"),
    ],
)
def test_an_error_names_the_file_that_caused_it(project, name, text):
    project.write(f"conf/{name}.yaml", text)
    with pytest.raises(trialrun.ConfigError, match=name):
        trialrun.run(name.replace("/", "="))


def test_an_error_names_no_other_file(project):
    project.write("conf/optimizer/mine.yaml", "_target_: keras.optimizers.SGD\nlr: 0.25")
    assert "mine.yaml" not in project("optimizer=mine", "train.epochs=x", code=2).err
    assert "mine.yaml" in project("optimizer=mine", "optimizer.rho=0.5", code=2).err
