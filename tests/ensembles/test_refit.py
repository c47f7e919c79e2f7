import json
import math

import numpy as np
import pytest

import trialrun
from runner.core.source import Context
from runner.datasets.splits import split_rows
from runner.store.folder import Folder
from tests.harness import assert_mirrored, mlflow_runs
from tests.samples import ON_CHURN, churn

SMALL = (*ON_CHURN, "model.widths=[8]", "train.batch_size=32", "train.log_every=1")


@pytest.mark.parametrize(
    ("sizes", "settings"),
    [({"train": 50}, {}), ({"train": 50}, {"folds": 3, "fold": 1}), ({"train": 50, "val": 9}, {})],
)
def test_validation_joins_training_and_the_test_rows_stay(sizes, settings):
    before, after = (
        split_rows(Context(), sizes, settings | {"train_on_val": on}) for on in (False, True)
    )
    assert sorted([*before["train"], *before["val"]]) == after["train"].tolist()
    assert (len(after["val"]), after["test"].tolist()) == (0, before["test"].tolist())


@pytest.mark.slow
def test_a_sweeps_best_is_trained_for_its_best_epochs_on_more_data(tracked):
    churn().to_csv(tracked.path / "churn.csv", index=False)
    words = ("decay=cosine", "decay.warmup_steps=14", "train.patience=2", "task.threshold=f1")
    tracked.sweep(
        "name=digits",
        *SMALL,
        *words,
        "optimizer.lr=0.05,0.1",
        "sweep.workers=1",
        "tracking.mode=live",
    )
    sweep, done = tracked.swept(), tracked("refit", "swept", "diagnostics.pictures=false")
    best, run = sweep.trials[sweep.state["winner"]["trial"]], tracked.run(done.id)
    epochs, epoch = best.result["best"]["step"] / math.ceil(420 / 32), math.ceil(510 / 32)
    assert (done.out, run.result["step"]) == (f"{run.id}\n", epochs * epoch)
    assert 1 < epochs < 30
    assert "510 train, 0 val, 90 test" in done.err
    rates = [rate for _, rate in run.curve("train/lr")]
    assert (np.argmax(rates) + 1, rates[-1] < max(rates) / 50) == (epoch, True)
    decoding = json.loads((run.path / "signature.json").read_text())["decoding"]
    assert decoding["threshold"] == best.result["metrics"]["threshold/value"]
    assert trialrun.load(run.path).evaluate()["f1"] == pytest.approx(
        run.result["metrics"]["test/f1"]
    )
    record = assert_mirrored(client := tracked.mlflow(), run)
    (parent,) = mlflow_runs(client, id=best.result["id"])
    assert record.data.tags["trialrun.source"] == best.result["id"]
    assert record.data.tags["trialrun.source_run_id"] == parent.info.run_id
    assert "no validation" in tracked("refit", run.id, code=2).err


@pytest.mark.slow
def test_what_followed_validation_is_replayed_or_left_out(project):
    churn().to_csv(project.path / "churn.csv", index=False)
    churn(100, seed=1).to_csv(project.path / "val.csv", index=False)
    first = project.train(
        *(*SMALL, "data.val_path=val.csv", "optimizer.lr=0.5", "decay=plateau", "decay.patience=1"),
        *(
            "hooks.stop._target_=keras.callbacks.EarlyStopping",
            "hooks.stop.patience=9",
            "train.epochs=12",
        ),
    )
    done = project("refit", first.id)
    assert "610 train, 0 val, 90 test" in done.err
    assert "hooks.stop is left out" in done.err
    # The rate in the middle of each epoch.
    then = [rate for _, rate in first.curve("train/lr")[: first.result["best"]["step"]]][8::16]
    assert [rate for _, rate in project.run(done.id).curve("train/lr")][10::20] == then
    assert len(set(then)) > 1


@pytest.mark.slow
def test_a_refit_holds_out_what_its_source_did_and_refuses_changed_data(project):
    project.write(
        "own.py",
        """
        import numpy as np

        def load():
            x = np.load("x.npy")
            return x, x[:, 0] > 0
        """,
    )
    x = np.random.default_rng(0).normal(size=(120, 3))
    np.save(project.path / "x.npy", x)
    first = project.train("data=custom", "data._target_=own.load", "train.steps=4")
    # As if another release had drawn its split.
    source = Folder(first.path)
    codes = np.roll(source.split_codes(), 7)
    source.write_split_codes(codes)
    source.write_config(source.config().with_values({"pinned.data_digest": None}))
    refit = project.run(project("refit", first.id).id)
    assert Folder(refit.path).split_codes().tolist() == np.where(codes == 2, 2, 0).tolist()

    second = project.train("data=custom", "data._target_=own.load", "train.steps=4", "id=second")
    np.save(project.path / "x.npy", x[::-1])
    assert "has changed since" in project("refit", second.id, code=3).err
