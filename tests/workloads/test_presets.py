"""Every preset and learner is an ordinary run: it resumes, is scored, predicts and generates."""

import csv
import io
import signal

import keras
import numpy as np
import pytest
from PIL import Image

from runner.config.compose import Composer
from runner.config.overrides import parse_overrides
from runner.store.archive import read_state
from runner.store.folder import Folder
from runner.workloads.go.sgf import final_position
from tests.harness import ROOT, slow_except
from tests.workloads import LEARNERS, SHORT, SMALL_CONVNET, STEPS, WORKLOADS, write_data

KILLED_AT = 17
DRAWN = {"go9": "policy", "captcha": "readings", "unet": "overlays"}


@pytest.fixture(scope="module")
def project(shared_project):
    write_data(shared_project.path)
    shared_project.write(
        "dying.py",
        f"""
        import os, signal

        def hook():
            def die(report):
                if report.step == {KILLED_AT} and "DIE" in os.environ:
                    os.kill(os.getpid(), signal.SIGKILL)
            return die
        """,
    )
    return shared_project


@pytest.fixture(scope="module")
def trained(project):
    def train(name):
        if not (run := project.run(name)).path.exists():
            words = (WORKLOADS | LEARNERS)[name]
            run = project.train(*words, f"id={name}", f"diagnostics.pictures={name in DRAWN}")
        return run

    return train


def test_every_preset_with_data_of_its_own_is_covered():
    presets = {file.stem for file in (ROOT / "conf/experiment").glob("*.yaml")}
    covered = {words[0].removeprefix("experiment=") for words in WORKLOADS.values()}
    assert presets - covered == {"fashion_mnist", "compress", "compress_front"}


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS | LEARNERS)
def test_a_killed_run_resumes_bit_identically(project, trained, name):
    words = (*(WORKLOADS | LEARNERS)[name], f"id=killed-{name}", "checkpoint.every=7")
    hook = ("hooks.die._target_=dying.hook", f"hooks.die.every={KILLED_AT}")
    quiet = ("tracking.mode=offline", "diagnostics.pictures=false")
    project(*words, *hook, *quiet, env={"DIE": "1"}, code=-signal.SIGKILL)
    killed, unbroken = project.run(f"killed-{name}"), trained(name)
    assert killed.checkpoints == [7, 14]

    assert "bit for bit" not in project("resume", killed.id).err
    assert (killed.result["step"], killed.digest) == (STEPS, unbroken.digest)
    assert killed.results_of_training == unbroken.results_of_training


@pytest.mark.parametrize("name", slow_except(["go9", "text", "captcha", "segnet", "catch"], "text"))
def test_the_stored_model_scores_what_the_run_said(project, trained, name):
    result = trained(name).result
    scores = project("evaluate", name, "--split", "val", "--json").json["metrics"]
    metric = result["objective"]["metric"]
    assert scores[metric] == pytest.approx(result["best"]["value"], rel=1e-4)


@pytest.mark.parametrize(("name", "plot"), DRAWN.items())
@pytest.mark.slow
def test_a_run_saves_its_tasks_plot(trained, name, plot):
    """`tests/tasks/test_plots.py` checks what each plot shows."""
    image = Image.open(trained(name).path / "pictures" / f"{plot}.png")
    assert image.width > 400
    assert np.mean(np.array(image.convert("L")) < 255) > 0.05  # More than empty axes would cover.


@pytest.mark.parametrize(
    ("preset", "counts"),
    [
        ("go9", (190_775, 191_997)),
        pytest.param("go19", (22_827_871, 22_847_845), marks=pytest.mark.slow),
    ],
)
def test_dual_net_has_minigos_parameters(preset, counts):
    from models.dual_net import dual_net
    from runner.workloads.go.examples import spec_for

    tree = Composer().compose(parse_overrides([f"experiment={preset}", "data.path=games"]))
    del tree["model"]["_target_"]
    model = dual_net(spec_for(tree["data"]["size"]), **tree["model"])
    assert (
        sum(np.prod(each.shape) for each in model.trainable_weights),
        model.count_params(),
    ) == counts


@pytest.mark.slow
def test_predict_reads_a_game_and_names_a_move(project, trained):
    (row,) = csv.DictReader(io.StringIO(project("predict", trained("go9").id, "games/03.sgf").out))
    position = final_position((project.path / "games/03.sgf").read_bytes(), 9, "")
    *logits, value = keras.models.load_model(trained("go9").path / "model.keras")(position[None])[0]
    moves = [f"{column}{line}" for line in range(9, 0, -1) for column in "ABCDEFGHJ"]
    assert row["prediction"] == [*moves, "pass"][np.argmax(logits)]
    assert float(row["value"]) == pytest.approx(float(value), abs=1e-5)


@pytest.mark.slow
def test_predict_writes_masks_at_each_images_size(project, trained):
    project("predict", trained("unet").id, "cells/images", "--output", "masks")
    found = []
    for image in (project.path / "cells/images").iterdir():
        mask, truth = (
            Image.open(project.path / each / image.name) for each in ("masks", "cells/masks")
        )
        assert mask.size == Image.open(image).size
        found += np.array(truth)[np.array(mask) == 255].tolist()
    assert np.mean(found) > 255 / 2  # Most of what it marks is a cell, as a tenth of all is.


def stored(run, step):
    return read_state(run.path / f"checkpoints/step-{step:08}.npz")["trainer"]["engine"]


@pytest.mark.slow
def test_recurrent_state_is_carried_and_the_target_network_and_codebooks_follow(project, trained):
    assert np.all(stored(trained("text"), STEPS)["carry"][0])
    words = (
        *WORKLOADS["cartpole"],
        "learner=cluster",
        "learner.spare_ends=false",
        "learner.every=4",
    )
    run = project.train(
        *words, "checkpoint.every=5", "train.ema=0.5", "backend.precision=mixed_bfloat16"
    )
    early, late = stored(run, 10), stored(run, 15)
    np.testing.assert_equal(late["task"], late["constrained"])
    assert not np.array_equal(early["learner"][0], late["learner"][0])


SHARDED = {
    "byte_gru": (*WORKLOADS["text"], "data.length=2", "task.sample_length=0"),
    "convnet": (*SHORT, *SMALL_CONVNET, "model.dropout=0"),
    "dual_net": WORKLOADS["go9"],
}


@pytest.mark.parametrize("model", SHARDED)
@pytest.mark.slow
def test_batch_shards_follow_the_whole_batch_resume_exactly_and_are_kept_as_a_run_began(
    project, model
):
    words = (*SHARDED[model], "train.batch_size=32", "backend.threads=2", "train.steps=8")
    words += ("train.log_every=1", "backend.batch_shards=true")
    sharded, paused = project.train(*words), project.train(*words, "train.stop_at=3")
    assert "bit for bit" not in project("resume", paused.id).err
    assert (paused.digest, pinned(paused)["batch_shards"]) == (sharded.digest, 2)

    # As if it had begun without shards.
    earlier = project.train(*words, "train.stop_at=3")
    config = Folder(earlier.path).config()
    Folder(earlier.path).write_config(config.with_values({"pinned.batch_shards": 1}))
    assert "bit for bit" not in project("resume", earlier.id).err
    assert pinned(earlier)["batch_shards"] == 1
    for metric in ("train/loss", "val/loss"):
        assert np.array(earlier.curve(metric)) == pytest.approx(
            np.array(sharded.curve(metric)), rel=1e-4
        )


@pytest.mark.slow
def test_a_warm_worker_keeps_its_batch_shards(project):
    words = (*SHARDED["byte_gru"], "train.batch_size=32", "backend.threads=2", "train.steps=4")
    words += ("name=digits", "backend.batch_shards=true")
    warm = project.sweep(*words, "seed=0,1", "sweep.workers=1").trials[1]
    assert "2 threads, one for each batch shard" in (warm.path / "run.log").read_text()
    assert warm.digest == project.train(*words, "seed=1").digest


def pinned(run):
    return Folder(run.path).config().tree["pinned"]


def test_samples_are_kept_beside_the_true_bytes(trained):
    files = sorted((trained("text").path / "samples").iterdir())
    assert [int(file.stem) for file in files] == [12, 24]
    assert files[0].read_text().partition("the true bytes")[2].count('{"n": ')


@pytest.mark.slow
def test_generate_follows_the_corpus_the_prefix_and_the_seed(project, trained):
    def generated(folder, *words):
        project("generate", trained("fuzz_corpus").id, "--output", folder, *words)
        return [file.read_bytes() for file in sorted((project.path / folder).iterdir())]

    files = generated("plain", "--count", "101")
    assert len(files) == 101
    assert all(each[:1] == b"{" and 9 <= len(each) <= 19 for each in files)
    asked = ("--count", "3", "--prefix", "abc", "--length", "40", "--seed")
    first, again, other = (
        generated(f"seed{place}", *asked, seed) for place, seed in enumerate("112")
    )
    assert first == again != other
    assert {(each[:3], len(each)) for each in first} == {(b"abc", 40)}


@pytest.mark.slow
def test_generate_refuses_other_models(project, trained):
    assert "data=text" in project("generate", trained("captcha").id, code=2).err


def test_too_small_a_corpus_says_the_size_needed(project):
    assert "needs 3,001" in project("experiment=fuzz_corpus", "data.path=corpus", code=3).err


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_a_learner_leaves_a_stock_model_and_its_true_size(trained, name):
    run = trained(name)
    file, metrics = run.path / "model.keras", run.result["metrics"]
    model = keras.models.load_model(file, safe_mode=True)
    assert metrics["model/bytes"] == file.stat().st_size
    assert metrics["model/parameters"] == model.count_params()
    assert metrics["model/nonzero"] == sum(map(np.count_nonzero, model.get_weights()))

    kernels = [each.numpy() for each in model.weights if each.name == "kernel"]
    if name == "prune":
        assert [np.mean(each == 0) for each in kernels] == [0, 0.75, 0.75, 0]
        assert [step for step, _ in run.curve("best/step")] == [STEPS]  # Not 12, before the target.
    elif name == "channel_prune":
        assert 0.35 < metrics["model/flops"] / metrics["start/model/flops"] <= 0.5
    elif name == "quantize":
        buckets = kernels[2].reshape(-1, 256)
        assert max(len(np.unique(each)) for each in buckets) <= 16 < len(np.unique(buckets))
        last_hidden = keras.Model(model.inputs[0], model.get_layer("logits").input)
        assert (
            2 < len(np.unique(last_hidden(np.random.default_rng(0).random((200, 8, 8, 1))))) <= 64
        )
    else:
        assert [len(np.unique(each)) for each in kernels] == [36, 8, 8, 160]
