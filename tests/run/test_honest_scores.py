"""A score is that of the model that ships, on examples that it has not seen."""

import shutil

import keras
import numpy as np
import pandas as pd
import pytest

from runner.config.compose import Composer
from runner.config.config import Config
from runner.config.overrides import parse_overrides
from tests.harness import TINY
from tests.samples import ON_CHURN, churn

pytestmark = pytest.mark.slow


def test_a_warm_start_or_a_teacher_may_not_have_trained_on_what_is_held_out(project):
    churn().to_csv(project.path / "churn.csv", index=False)
    shutil.copy(project.path / "churn.csv", project.path / "copy.csv")
    churn(seed=1).to_csv(project.path / "other.csv", index=False)
    words = (*ON_CHURN, *TINY, "debug=quick")
    project.train(*ON_CHURN, *TINY, "id=base", "data.split_seed=3")
    for more in (["train.init_from=base"], ["distill.teacher=base", "data.path=copy.csv"]):
        assert "Split as it did, with data.split_seed=3" in project(*words, *more, code=2).err
    project(*words, "train.init_from=base", "data.split_seed=3")
    project(*words, "train.init_from=base", "data.path=other.csv")
    pd.concat([churn(seed=1), churn()]).to_csv(project.path / "more.csv", index=False)
    assert (
        "has trained on"
        in project(*words, "train.init_from=base", "data.path=more.csv", code=2).err
    )
    pd.concat([churn(), churn(seed=1)]).to_csv(project.path / "churn.csv", index=False)
    grown = project(*words, "train.init_from=base", "data.split_seed=3", code=2)
    assert "hold out new examples" in grown.err


def test_a_longer_run_does_not_train_at_a_rate_of_zero(project):
    run = project.train(*TINY, "decay=cosine", "train.log_every=20")
    project("resume", run.id, "train.steps=120")
    assert dict(run.curve("train/lr"))[80] == pytest.approx(0.25e-3, rel=0.05)
    assert run.result["exact"] is False
    fixed = project.train(*TINY, "decay=cosine", "decay.steps=60")
    assert "learning rate is 0" in project("resume", fixed.id, "train.steps=120", code=2).err
    assert fixed.result["status"] == "finished"


def test_a_second_learner_keeps_the_zeros_of_the_first(project):
    def zeros(run):
        return keras.saving.load_model(run.path / "model.keras").get_weights()[2] == 0

    words = ("model.widths=[16,16]", "train.steps=60")
    pruned = zeros(project.train(*words, "learner=prune", "learner.sparsity=0.75", "id=pruned"))
    assert pruned.mean() == 0.75
    for learner in ("quantize", "cluster"):
        run = project.train(
            *words, f"learner={learner}", "train.init_from=pruned", "train.stop_at=30"
        )
        project("resume", run.id)
        assert zeros(run)[pruned].all()


def test_rows_of_a_new_class_count_as_mistakes(project):
    rows = churn()
    rows.to_csv(project.path / "churn.csv", index=False)
    pd.concat([rows, rows[:200].assign(left="moved")]).to_csv(project.path / "new.csv", index=False)
    run = project.train(*ON_CHURN, *TINY)
    known, more = (
        project("evaluate", run.id, "--data", file, "--json").json
        for file in ("churn.csv", "new.csv")
    )
    assert more["examples"] == 800
    assert more["metrics"]["test/accuracy"] == pytest.approx(
        0.75 * known["metrics"]["test/accuracy"]
    )


def test_an_interval_is_no_narrower_for_having_each_row_many_times(project):
    def width(times):
        rows = churn().assign(patient=np.arange(600) // 10)
        rows.loc[rows.index.repeat(times)].to_csv(project.path / "churn.csv", index=False)
        words = (*ON_CHURN, *TINY, "data.group=patient", "optimizer.lr=1e-9")
        runs = [project.train(*words, f"seed={seed}").id for seed in (0, 1)]
        first = project("compare", *runs, "--json").json["intervals"][0]
        return first["high"] - first["low"]

    assert width(8) == pytest.approx(width(1), rel=0.3)


def test_a_q_learner_is_judged_by_its_return_unless_told_otherwise():
    def objective(*words):
        return Config.new(Composer().compose(parse_overrides(words))).settings.objective.metric

    assert objective("data=gym") == ["val/return"]
    assert objective("data=gym", "objective.metric=val/loss") == objective() == ["val/loss"]
