"""`experiment=table` from end to end, on a table with numbers, categories, dates and text."""

import mlflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import trialrun
from tests.harness import mlflow_runs
from tests.samples import reviews

pytestmark = pytest.mark.slow

TABLE = ("experiment=table", "data.path=reviews.csv")
STARS = (*TABLE, "data.target=stars")
NEW = reviews(20, seed=1)


@pytest.fixture(scope="module")
def project(shared_project):
    reviews().to_csv(shared_project.path / "reviews.csv", index=False)
    NEW.to_csv(shared_project.path / "new.csv", index=False)
    shared_project.train(*STARS, "id=stars", "train.epochs=12", "tracking.mode=live")
    return shared_project


@pytest.fixture(scope="module")
def expected(project):
    return trialrun.load(project.run("stars").path).predict(NEW)


def test_it_learns_from_the_text_and_logs_the_auc(project, expected):
    run = project.run("stars")
    assert run.result["metrics"]["val/auc"] > 0.95
    assert run.result["metrics"]["test/auc"] > 0.95
    assert (expected["prediction"] == NEW["stars"])[NEW["review"].notna()].all()
    assert (
        project("evaluate", "stars", "--data", "new.csv", "--json").json["metrics"]["test/auc"]
        > 0.95
    )


def test_mlflow_serves_it_from_raw_rows(project, expected):
    client = project.mlflow()
    (output,) = client.get_run(mlflow_runs(client, id="stars")[0].info.run_id).outputs.model_outputs
    served = mlflow.pyfunc.load_model(client.get_logged_model(output.model_id).artifact_location)
    pd.testing.assert_frame_equal(served.predict(NEW), expected, atol=1e-5)


def test_a_saved_model_takes_raw_columns(project, expected):
    project("export", "stars", "--output", "served")
    given = {name: tf.constant(list(NEW[name].fillna(""))) for name in ("review", "shop")}
    given |= {name: tf.constant(NEW[name]) for name in ("items", "price")}
    days = (pd.to_datetime(NEW["bought"]) - pd.Timestamp(0)).dt.days.astype(float)
    saved = tf.saved_model.load(project.path / "served")
    found = saved.raw(given | {"bought": tf.constant(days)})
    np.testing.assert_allclose(found["probabilities"][:, 1], expected["prob_many"], atol=1e-5)


def test_it_keeps_its_score_in_int8(project):
    done = project("export", "stars", "--format", "litert_int8", "--json").json
    assert done["after"] == pytest.approx(done["before"], abs=0.03)


@pytest.mark.parametrize(
    "learner",
    [
        ("learner=prune",),
        ("learner=channel_prune", "learner.by=loss"),
        ("learner=quantize", "learner.activation_bits=8"),
    ],
    ids=lambda words: words[0],
)
def test_a_learner_compresses_it(project, learner):
    run = project.train(*STARS, *learner, "train.init_from=stars", "train.epochs=2")
    assert run.result["metrics"]["test/auc"] > 0.95


def test_a_target_that_was_never_negative_is_not_predicted_so(project):
    run = project.train(*TABLE, "data.target=price", "train.epochs=12")
    assert trialrun.load(run.path).predict(reviews(200, seed=2))["prediction"].min() == 0
