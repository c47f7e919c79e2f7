import numpy as np
import pytest

from tests.harness import ROOT

pytestmark = pytest.mark.usefixtures("_recipes")


@pytest.fixture
def _recipes(project):
    project.write("own.py", (ROOT / "tests/training/own_steps.py").read_text())


def words(model, *more):
    """Three epochs of six steps."""
    parts = "model=custom", f"model._target_=own.{model}", "data=custom"
    data = "data._target_=own.unlabelled", "data.test_fraction=0"
    return *parts, *data, "train.batch_size=8", "train.epochs=3", *more


@pytest.mark.slow
def test_a_gan_resumes_exactly_in_the_middle_of_an_epoch(project):
    whole = project.train(*words("gan"))
    broken = project.train(*words("gan", "train.stop_at=8", "train.log_every=5"))
    said = project("resume", broken.id).err
    assert "the model has no test_step: the last weights are kept" in " ".join(said.split())
    assert "scores none, since the model has no test_step" in " ".join(said.split())
    assert (broken.digest, broken.result["exact"]) == (whole.digest, True)
    assert broken.curve("model/bytes") == whole.curve("model/bytes")
    assert [step for step, _ in whole.curve("train/g_loss")] == [6, 12, 18]
    assert set(whole.curve("train/g_loss")) < set(broken.curve("train/g_loss"))


@pytest.mark.slow
def test_unseeded_noise_follows_the_step_and_an_evaluation_changes_nothing(project):
    whole = project.train(*words("vae"))
    broken = project.train(*words("vae", "train.stop_at=8", "train.eval_every=2"))
    project("resume", broken.id)
    assert broken.digest == whole.digest
    assert broken.curve("train/loss") == whole.curve("train/loss")
    assert set(whole.curve("val/loss")) < set(broken.curve("val/loss"))
    assert whole.result["best"]["value"] == min(value for _, value in whole.curve("val/loss"))


@pytest.mark.slow
def test_a_tracker_is_the_mean_over_the_epoch_and_is_judged_at_its_end(project):
    run = project.train(*words("vae", "train.log_every=1", "objective.metric=train/loss"))
    running, single = (dict(run.curve(f"train/{name}")) for name in ("loss", "batch_loss"))
    assert running[7] == single[7]
    assert running[12] == pytest.approx(np.mean([single[step] for step in range(7, 13)]))
    assert {step for step, _ in run.curve("best/step")} <= {6, 12, 18}


@pytest.mark.slow
def test_spoilt_weights_are_never_saved(project):
    run = project.train(*words("spoiling"), code=5)
    assert (run.result["status"], run.checkpoints) == ("diverged", [3])
    with np.load(next(run.path.glob("checkpoints/step-*.npz"))) as stored:
        assert all(np.isfinite(stored[name]).all() for name in stored if name != "state.json")
    findings = project("postmortem", run.id, "--json").json
    assert (findings["step"], findings["has_own_step"]) == (4, True)
    assert "diverged at step 4" in project("postmortem", run.id).out


@pytest.mark.slow
def test_the_only_optimizers_rate_can_be_swept_and_decayed(project):
    sweep = project.sweep(*words("vae", "name=digits", "optimizer.lr=0.0001,0.1", "decay=cosine"))
    assert sweep.statuses == ["finished", "finished"]
    slow, fast = sweep.trials
    assert fast.result["best"]["value"] < slow.result["best"]["value"]
    assert fast.curve("train/lr")[0][1] == pytest.approx(0.1 * (1 + np.cos(np.pi * 5 / 18)) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.clip_norm=1", "train.clip_norm cannot apply to a model with its own train_step"),
        ("optimizer.lr=0.001", "it has by_part.d, by_part.g"),
        ("train.patience=2", "Set objective.metric to one of: train/d_loss, train/g_loss"),
    ],
)
def test_what_cannot_apply_is_refused(project, setting, message):
    assert message in " ".join(project(*words("gan", setting), code=2).err.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "debug=eager",
        "debug=numerics",
        "debug=quick",
        "debug=overfit",
        "diagnostics.tensorboard=true",
    ],
)
def test_a_model_without_a_call_can_be_debugged(project, setting):
    assert "Traceback" not in project(*words("gan", setting, "tracking.mode=offline")).err
