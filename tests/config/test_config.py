"""Composing settings, and refusing bad ones before anything is written."""

import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from tests.harness import ROOT, TINY


def composed(project, *words):
    return OmegaConf.create(project(*words, "--cfg", "job").out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("model=mpl", "Did you mean mlp?"),
        ("data=null", "data has no option null"),
        ("tracking=x", "tracking.KEY=VALUE"),
        ("modle=mlp", "Did you mean model?"),
        ("epochs=3", "Did you mean train.epochs?"),
        ("trian.epochs=3", "Did you mean train.epochs?"),
        ("+train.epoch=3", "Did you mean epochs?"),
        ("optimizer.momentum=0.9", "optimizer=adam has no setting optimizer.momentum"),
        ("rnus", "Did you mean runs?"),
        ("train.batch_size=0", "Try train.batch_size=64"),
        ("train.batch_size=true", "should be a number"),
        ("train.batch_size=big", "train.batch_size=big is not allowed"),
        ("train.micro_batches=5", "Try train.batch_size=65"),
        ("optimizer.lr=-1", "optimizer.lr=-1 is not allowed: it should be greater than 0"),
        ("optimizer.lr=nan", "finite"),
        ("optimizer.beta_1=1.5", "less than 1"),
        ("train.steps=5 train.epochs=5", "only one"),
        ("seed=-1 train.ema=2", "2 problems"),
        ("objective.metric=test/accuracy", "Try objective.metric=val/accuracy"),
        ("objective.metric=train/lr", "objective.mode=min"),
        ("id=../out", "names a folder"),
        ("name=artifacts", "reserved"),
        ("tracking.uri=./mlruns", "sqlite:///FILE"),
        ("model.activation=a(b", "quote it"),
        ("model.activation=${nope}", "model.activation has no value"),
        ("home=/dev/null/runs", "cannot be written"),
        ("--config-dir nowhere", "not a folder"),
        ("+model.api_key=${oc.env:UNSET_VARIABLE}", "UNSET_VARIABLE"),
        # These need the data or the model.
        ("model.dropout=1.5", "model.dropout=1.5 is not allowed"),
        ("model.widths=64", "Try 'model.widths=[64]'"),
        ("model.widths=[64,0]", "model.widths.1=0"),
        ("model.activation=rleu", "Did you mean relu?"),
        ("+model.width=3", "Did you mean model.widths?"),
        ("model=resnet model.depth=21", "Try model.depth=20"),
        ("model=convnet model.filters=[2,2,2,2]", "at most 3"),
        ("model._target_=nets.absent", "No module named 'nets'"),
        ("objective.metric=val/mean_auc", "is not a metric of this run"),
        ("train.trainable=[head]", "logits/kernel"),
        ("decay=piecewise decay.boundaries=[5]", "Give 2 factors"),
        ("decay=plateau data.val_fraction=0", "no validation examples"),
        ("data.val_fraction=0.9", "nothing to train on"),
        ("+optimizer.use_ema=true", "Use train.ema"),
        ("+optimizer.betta=1", "betta"),
        ("task.class_weights=[1,2]", "10 classes"),
    ],
)
def test_a_bad_setting_is_named_and_leaves_nothing(project, words, expected):
    assert expected in project(*words.split(), code=2).err
    assert not list(project.path.iterdir())


def test_a_model_with_the_wrong_outputs_is_refused(project):
    project.write(
        "nets.py",
        """
        import keras

        def three(spec, **unused):
            return keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(3)])

        def wide(**unused):
            return keras.Sequential([keras.Input([784]), keras.layers.Dense(10)])
        """,
    )
    assert (
        "gives (3,), but the data needs (10,)" in project("model._target_=nets.three", code=2).err
    )
    assert "inputs of shape (8, 8, 1)" in project("model._target_=nets.wide", code=2).err
    assert not project.home.exists()


def test_too_little_data_is_exit_3(project):
    assert "1257 training examples" in project("train.batch_size=2000", code=3).err


@pytest.mark.parametrize("words", ["optimizer.lrr=1", "train.batch_size=0", "--help", "runs"])
def test_quick_answers_import_nothing_heavy(project, words):
    command = [sys.executable, "-X", "importtime", ROOT / "run.py", words]
    imports = subprocess.run(command, cwd=project.path, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "runner.cli" in imported
    assert not imported & {"tensorflow", "keras", "mlflow", "pandas", "optuna"}


def test_what_is_typed_beats_the_preset_wherever_it_stands(project):
    config = composed(project, "optimizer.lr=0.5", "train.steps=7", "experiment=fashion_mnist")
    assert (config.optimizer.lr, config.train.steps, config.train.epochs) == (0.5, 7, None)
    assert config.decay.warmup_steps == 100


@pytest.mark.slow
def test_a_presets_settings_go_with_its_choice(project):
    project.write(
        "conf/experiment/mine.yaml",
        """
        # @package _global_
        defaults:
          - override /model: convnet
        model: {filters: [3], dropout: 0.4}
        train: {steps: 9}
        """,
    )
    kept = composed(project, "experiment=mine", "model=convnet")
    assert (kept.model.filters, kept.train.steps, kept.train.epochs) == ([3], 9, None)
    assert composed(project, "experiment=mine", "model=mlp").model == composed(project).model


def test_a_misspelt_key_in_a_preset_is_refused(project):
    project.write("conf/experiment/mine.yaml", "# @package _global_\ntrain: {epocs: 9}")
    assert "no setting train.epocs" in project("experiment=mine", code=2).err


@pytest.mark.slow
def test_the_users_folder_comes_before_ours(project):
    project.write("mine/optimizer/sgd.yaml", "_target_: keras.optimizers.SGD\nlr: 0.25")
    assert composed(project, "optimizer=sgd", "--config-dir", "mine", "seed=3").optimizer.lr == 0.25
    run = project.train("optimizer=sgd", "-cd", "mine", *TINY)
    assert run.result["metrics"]["train/lr"] == 0.25


@pytest.mark.slow
def test_names_paths_and_tags_are_text_as_typed(project):
    home = "my runs/ä=1,(x)~?%41"
    done = project(*TINY, "id=1.10", "name=010", f"home={home}", "tracking.tags.note=no, really")
    stored = OmegaConf.load(project.path / home / "010/1.10/config.yaml")
    assert (stored.id, stored.name, stored.tracking.tags.note) == ("1.10", "010", "no, really")
    assert "Warning" not in done.err
    assert len(list((project.path / home).glob("artifacts/010/*/artifacts/config.yaml"))) == 1
    assert [file.name for file in project.path.iterdir()] == ["my runs"]


def test_home_comes_from_the_environment(project):
    done = project(
        *TINY, "tracking.mode=offline", "diagnostics.pictures=false", env={"TRIALRUN_HOME": "there"}
    )
    assert (project.path / "there/digits" / done.id).is_dir()


def test_hydras_own_flags_work(project):
    assert "optimizer: adadelta, adagrad, adam" in project("--help").out
    assert "\ntensorflow 2." in project("--version").out
    assert "model/mlp" in project("--info", "defaults").out
    completed = project("-sc", "query=bash", env={"COMP_LINE": "trialrun model=c"})
    assert "model=convnet" in completed.out.split()
