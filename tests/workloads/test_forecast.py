"""experiment=forecast, from a file to a served model."""

import io
import shlex
import shutil

import mlflow
import numpy as np
import pandas as pd
import pytest

from tests.served import serving

pytestmark = pytest.mark.slow

WORDS = shlex.split(
    "experiment=forecast data.path=sales.csv data.time=month data.target=sold data.group=shop "
    "data.horizon=6 train.steps=300 train.eval_every=100 optimizer.lr=0.02"
)
MONTH = np.arange(78)
WHOLE = pd.concat(
    pd.DataFrame(
        {
            "shop": shop,
            "month": pd.date_range("2015-01-01", periods=78, freq="MS").strftime("%Y-%m-%d"),
            "sold": size * (10 + 0.1 * MONTH + np.sin(MONTH * np.pi / 6)),
            "sky": np.where(MONTH % 5, "sun", "rain"),
        }
    )
    for shop, size in {"east": 1, "west": 1000}.items()
)
PAST, FUTURE = WHOLE[WHOLE.index < 72], WHOLE[WHOLE.index >= 72]


@pytest.fixture(scope="module")
def shops(shared_project, empty_database):
    shared_project.home.mkdir()
    shutil.copy(empty_database, shared_project.home)
    PAST.to_csv(shared_project.path / "sales.csv", index=False)
    shared_project.done = shared_project(
        *WORDS, "id=whole", "tracking.mode=offline", "tracking.register=sales"
    )
    return shared_project


def assert_foretold(found):
    assert list(found.columns) == ["shop", "month", "prediction"]
    assert list(found["shop"]) == list(FUTURE["shop"])
    assert list(found["month"].astype(str).str[:10]) == list(FUTURE["month"])
    assert list(found["prediction"]) == pytest.approx(list(FUTURE["sold"]), rel=0.02)


def test_it_follows_a_trend_and_a_season_in_series_of_any_size(shops):
    run = shops.run("whole")
    metrics = run.result["metrics"]
    assert metrics["test/loss"] < 0.2 * metrics["baseline/test/loss"]
    assert metrics["test/mase"] == pytest.approx(metrics["test/loss"], rel=1e-3)
    sold = PAST["sold"].to_numpy().reshape(2, 72)
    errors = [sold[:, end + 1 : end + 7] - sold[:, end - 11 : end - 5] for end in range(60, 66)]
    assert metrics["baseline/test/mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    assert "(baseline " in shops.done.err
    assert "warning" not in shops.done.err.lower()
    assert {"forecasts", "error_by_step"} <= {file.stem for file in run.path.glob("pictures/*")}
    assert_foretold(pd.read_csv(io.StringIO(shops("predict", "whole", "sales.csv").out)))


def test_it_is_scored_again(shops):
    loss = shops.run("whole").result["metrics"]["test/loss"]
    assert f"{loss:.4g}"[:-1] in shops("evaluate", "whole").out
    WHOLE.to_csv(shops.path / "more.csv", index=False)
    assert "rmse" in shops("evaluate", "whole", "--data", "more.csv").out


@pytest.mark.parametrize(("form", "name"), [("litert", "sales.tflite"), ("saved_model", "saved")])
def test_an_exported_file_forecasts_from_raw_rows(shops, form, name):
    shops("export", "whole", "--format", form, "--output", name)
    assert_foretold(pd.read_csv(io.StringIO(shops("predict", name, "sales.csv").out)))


def test_a_search_needs_no_ranges(shops):
    words = ("train.steps=100", "sweep.trials=2", "sweep.workers=1", "tracking.mode=offline")
    shops("-m", *WORDS[:-3], *words, "id=search")
    trials = pd.read_csv(shops.run("search").path / "trials.csv")
    assert trials["model.lasso"].nunique() == trials["optimizer.lr"].nunique() == 2


def test_mlflow_serves_it_from_raw_rows(shops, tmp_path):
    shops("sync")
    (version,) = shops.mlflow().search_model_versions("name = 'sales'")
    logged = shops.mlflow().get_logged_model(version.source.removeprefix("models:/"))
    assert_foretold(mlflow.pyfunc.load_model(logged.artifact_location).predict(PAST))
    with serving(shops, "models:/sales/1", tmp_path) as ask:
        assert_foretold(ask(PAST.to_csv(index=False), "text/csv"))
        body = f'{{"dataframe_records": {PAST.to_json(orient="records")}}}'
        assert_foretold(ask(body, "application/json"))


def test_a_compiled_model_of_ones_own_forecasts_in_the_targets_units(shops):
    shops.write(
        "nets.py",
        """
        import keras

        def linear(spec):
            layers = [keras.layers.Flatten(), keras.layers.Dense(6), keras.layers.Reshape((6, 1))]
            model = keras.Sequential([keras.Input(spec.input_shape), *layers])
            model.compile(loss="mse")
            return model
        """,
    )
    run = shops.train(*WORDS, "model=custom", "model._target_=nets.linear", "data.drop=sky")
    found = pd.read_csv(io.StringIO(shops("predict", run.id, "sales.csv").out))
    assert list(found["prediction"]) == pytest.approx(list(FUTURE["sold"]), rel=0.1)


def test_a_forecast_follows_planned_promotions_and_what_only_the_latest_data_shows(project):
    random, day = np.random.default_rng(0), np.arange(407)
    promo, coupon = random.random((2, 407)) < 0.2
    promo[400:], coupon[400:] = day[400:] == 402, day[400:] == 405
    sold = 50 + 100 * promo + 60 * coupon * (day > 300) + random.normal(size=407)
    table = pd.DataFrame({"day": pd.date_range("2023-01-01", periods=407), "promo": promo * 1})
    table.assign(coupon=coupon * 1, sold=np.where(day < 400, sold, np.nan)).to_csv(
        project.path / "sales.csv", index=False
    )
    data = ("data.path=sales.csv", "data.time=day", "data.target=sold", "data.horizon=7")
    run = project.train(
        "experiment=forecast", *data, "train.steps=400", "diagnostics.pictures=false"
    )
    found = pd.read_csv(io.StringIO(project("predict", run.id, "sales.csv").out))["prediction"]
    assert found[2] == pytest.approx(150, abs=15)
    assert list(found.drop([2, 5])) == pytest.approx([50] * 5, abs=15)
    assert found[5] > 65
    assert run.result["metrics"]["test/rmse"] > 18  # The scored network never saw a coupon work.
