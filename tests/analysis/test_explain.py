import numpy as np
import pandas as pd
import pytest

from runner.analysis.error_analysis import Classified, Decided
from runner.analysis.importance import places_of_columns
from runner.config.settings import Target
from runner.config.tree import from_yaml
from runner.core.batch import flatten
from runner.core.source import Context
from runner.factory.parts import open_source
from runner.serving.predicting import predict
from runner.serving.signature import Signature
from tests.harness import ROOT, mlflow_runs
from tests.samples import BRIEFLY, ON_CHURN, churn


def with_text_and_dates(table):
    random = np.random.default_rng(0)
    words = random.choice([f"word{n}" for n in range(40)], (len(table), 8))
    table = table.assign(note=list(map(" ".join, words)))
    table["joined"] = np.datetime64("2024-01-01") + random.permutation(len(table))
    table.loc[::7, "age"] = np.nan
    return table.astype({"joined": str})


@pytest.mark.parametrize("embeds", [False, True])
def test_shuffling_a_columns_places_is_shuffling_the_column(tmp_path, embeds):
    table = with_text_and_dates(churn(200))
    table.to_csv(tmp_path / "churn.csv", index=False)
    shipped = from_yaml((ROOT / "conf/data/csv.yaml").read_text())
    data = Target(**shipped | {"path": str(tmp_path / "churn.csv"), "target": "left"})
    encoding = open_source(data, Context(embeds_columns=embeds)).encoding
    side = {"dtype": "float32", "shape": [2]}
    signature = Signature(inputs=side, outputs=side, classes=["no", "yes"], encoding=encoding)

    def encoded(rows):
        seen = {}

        def network(inputs):
            seen.update(flatten("inputs", inputs))
            return np.zeros((len(rows), 2))

        list(predict(network, signature, rows, (), print))
        return seen

    columns = places_of_columns(signature)
    assert set(columns) == set(table) - {"left"} - (set() if embeds else {"note"})
    for name, places in columns.items():
        found = encoded(table)
        for key, part in places:
            found[key][:, part] = found[key][::-1, part].copy()
        wanted = encoded(table.assign(**{name: table[name].to_numpy()[::-1]}))
        assert all(np.array_equal(found[key], wanted[key]) for key in wanted), name


def test_scores_by_class_and_calibration_are_the_usual_ones():
    second, truth = np.array([0.95, 0.85, 0.65, 0.15, 0.15]), np.array([1, 0, 1, 1, 0], bool)
    probs, y_true = np.stack([1 - second, second], 1), np.stack([~truth, truth], 1)
    chunks = [Decided(y_true[part], probs[part], probs[part] > 0.5) for part in np.s_[:4, 4:]]
    found = Classified.of(["no", "yes"], lambda: chunks, 1, True).summary()
    usual = {"examples": 3, "precision": 2 / 3, "recall": 2 / 3, "f1": 2 / 3}
    area = (1 + 2 / 3 + 3 / 5) / 3
    assert found["classes"]["yes"] == pytest.approx(usual | {"average_precision": area})
    assert found["calibration"]["error"] == pytest.approx((0.05 + 0.85 + 0.35 + 2 * 0.35) / 5)
    last = {"threshold": 0.9, "precision": 1, "recall": 1 / 3}
    assert found["precision_recall"]["points"][-1] == pytest.approx(last)


@pytest.mark.slow
def test_a_planted_column_is_found_and_the_plots_reach_mlflow(tracked):
    churn(2000).to_csv(tracked.path / "churn.csv", index=False)
    run = tracked.train(
        *ON_CHURN, *BRIEFLY, "train.steps=200", "model.widths=[]", "tracking.mode=live"
    )
    found = tracked("explain", run.id, "--json").json
    (first, planted), _, *noise = found["importance"].items()
    assert (first, found["split"]) == ("fee", "val")
    assert planted > 10 * max(abs(value) for _, value in noise)
    assert found["metrics"]["val/loss"] == pytest.approx(run.result["best"]["value"], abs=1e-5)
    assert sum(one["examples"] for one in found["classes"].values()) == 300
    (record,) = mlflow_runs(client := tracked.mlflow())
    names = {"importance", "scores_by_class", "calibration", "precision_recall"}
    sent = {one.path for one in client.list_artifacts(record.info.run_id, "pictures")}
    assert sent == {f"pictures/{name}.png" for name in names}
    assert "accuracy" in tracked("explain", run.id, "--metric", "acuracy", code=2).err


@pytest.mark.slow
def test_a_forecast_is_explained_averaged_and_refitted(project):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(400, 2)).round(2), columns=["noise", "orders"])
    table["sales"] = (100 + 10 * table.orders.shift(1).fillna(0) + random.normal(size=400)).round(1)
    table["day"] = pd.date_range("2024-01-01", periods=400)
    table.to_csv(project.path / "sales.csv", index=False)
    data = ("experiment=forecast", "data.path=sales.csv", "data.time=day", "data.target=sales")
    words = (*data, "data.horizon=1", "data.window=2", *BRIEFLY, "train.steps=200", "seed=0,1")
    project.sweep(*words, "sweep=grid", "sweep.workers=1")
    mean = project.run(project("ensemble", "swept").id)
    found = project("explain", mean.id, "--json").json
    assert next(iter(found["importance"])) == "orders"
    assert found["residuals"]["sales"]["mae"] == pytest.approx(
        mean.result["metrics"]["val/mae"], rel=1e-4
    )
    assert (mean.path / "pictures/residuals.png").is_file()
    assert project("predict", mean.id, "sales.csv").out.startswith("day,prediction\n2025-02-04,")

    done = project("refit", "swept", "diagnostics.pictures=false")
    assert "338 train, 0 val, 60 test" in done.err
    assert "on 60 test examples" in project("explain", done.id).out
