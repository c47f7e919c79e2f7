"""An objective brings the metric that it needs."""

import pytest

from tests.harness import TINY


def test_a_keras_metric_is_added_for_training_and_for_evaluate(project):
    run = project.train(*TINY, "objective.metric=val/f1")
    best = run.result["best"]["value"]
    assert best == max(value for _, value in run.curve("val/f1"))
    scored = project("evaluate", run.id, "--split", "val", "--json").json["metrics"]
    assert scored["val/f1"] == pytest.approx(best)


@pytest.mark.slow
def test_a_regression_gets_only_a_regressions_metrics(project):
    project.write("t.csv", "x,y\n" + "".join(f"{x / 8},{x / 4 + 1}\n" for x in range(200)))
    words = ("data=csv", "data.path=t.csv", "data.target=y", "train.steps=2")
    assert project.train(*words, "objective.metric=val/mape").curve("val/mape")
    assert "is not a metric of this run" in project(*words, "objective.metric=val/auc", code=2).err


@pytest.mark.slow
def test_a_hooks_metric_of_the_same_name_is_left_alone(project):
    project.write(
        "mine.py",
        """
        class Hook:
            metrics, every = ["val/auc"], 7

            def __call__(self, report):
                report.metrics["val/auc"] = 2.0
        """,
    )
    run = project.train(*TINY, "hooks.mine._target_=mine.Hook", "objective.metric=val/auc")
    assert {value for _, value in run.curve("val/auc")} == {2.0}
    assert "test/auc" not in run.curves
