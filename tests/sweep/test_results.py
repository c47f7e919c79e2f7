"""A grid from start to finish: its trials, its files, and its record in MLflow."""

import re
import shutil
import signal
import statistics
import subprocess
import sys

import pytest
from scipy.stats import ttest_ind

from tests.conftest import unused_port
from tests.harness import ROOT, TINY, assert_mirrored, mlflow_runs

NOISY = (*TINY, "model.dropout=0.1", "train.ema=0.9", "checkpoint.every=10")
PINNED = ("backend.threads=1", "backend.xla=false")
GRID = ("optimizer=adam,momentum", "optimizer.lr=0.01,0.001", "seed=0,1")


@pytest.fixture(scope="module")
def grid(shared_project):
    return shared_project.sweep(*NOISY, *PINNED, *GRID, "sweep.workers=2", "tracking.mode=live")


def digests(sweep):
    return {
        (row["optimizer"], row["optimizer.lr"], row["seed"]): row["weights_sha256"]
        for row in sweep.table
    }


def by_mean(sweep):
    """The trials' numbers, by their config's mean and then by their own score."""

    def place(row):
        same = [
            float(other["val/loss"])
            for other in sweep.table
            if all(other[key] == row[key] for key in ("optimizer", "optimizer.lr"))
        ]
        return statistics.mean(same), float(row["val/loss"])

    return [row["trial"] for row in sorted(sweep.table, key=place)]


def test_configs_are_ranked_by_their_mean_over_seeds(grid, shared_project):
    assert grid.done.out == "swept\n"
    scores = {}
    for row in grid.table:
        scores.setdefault((row["optimizer"], float(row["optimizer.lr"])), []).append(
            float(row["val/loss"])
        )
    expected = sorted(scores, key=lambda key: statistics.mean(scores[key]))
    board = shared_project("show", "swept", "--json").json["leaderboard"]
    assert [tuple(row["settings"].values()) for row in board] == expected
    assert board[0]["spread"]["val/loss"] == pytest.approx(statistics.stdev(scores[expected[0]]))
    assert grid.state["best"]["value"] == pytest.approx(statistics.mean(scores[expected[0]]))
    p = ttest_ind(scores[expected[0]], scores[expected[1]], equal_var=False).pvalue
    assert f"(p = {p:.2g})" in grid.done.err
    assert ("cannot be told" in grid.done.err) == (p >= 0.05)


def test_only_the_winner_sees_the_test_split(grid):
    tested = [(row["optimizer"], row["optimizer.lr"]) for row in grid.table if row["test/accuracy"]]
    assert tested == [("adam", "0.01")] * 2


def test_the_table_has_every_validation_metric_at_the_best_step(grid):
    for row, trial in zip(grid.table, grid.trials, strict=True):
        assert (int(row["best_step"]), float(row["val/accuracy"])) in trial.curve("val/accuracy")
    assert "(the mean of the best config's 2 trials)" in grid.done.err


def test_a_trial_keeps_its_last_and_best_checkpoints(grid):
    for trial in grid.trials:
        assert sorted(file.name[:4] for file in (trial.path / "checkpoints").iterdir()) == [
            "best",
            "step",
        ]


@pytest.mark.slow
def test_a_warm_worker_gives_the_bits_of_a_run_alone(grid, project):
    assert digests(project.sweep(*NOISY, *PINNED, *GRID, "sweep.workers=1")) == digests(grid)
    assert len(set(digests(grid).values())) == 8
    alone = project.train(*NOISY, *PINNED, "optimizer=momentum", "optimizer.lr=0.001", "seed=1")
    assert alone.digest == digests(grid)["momentum", "0.001", "1"]


@pytest.mark.slow
def test_rerun_repeats_a_trial_with_nothing_pinned(project):
    sweep = project.sweep(
        "model.widths=[16]",
        "train.steps=3000",
        "train.eval_every=1000",
        "train.log_every=1000",
        "seed=range(6)",
        "sweep.workers=2",
    )
    assert "xla: true" in (sweep.trials[5].path / "config.yaml").read_text()
    assert project.run(project("rerun", "swe/5").id).digest == sweep.trials[5].digest


@pytest.mark.slow
def test_the_winners_command_and_preset_repeat_it(grid, shared_project, project):
    winner = grid.trials[grid.state["winner"]["trial"]]
    assert f"rerun swept/{winner.id}" in grid.done.err
    project.write("conf/experiment/best.yaml", (grid.path / "best.yaml").read_text())
    assert project.train("experiment=best").digest == winner.digest


def test_mlflow_has_a_parent_with_a_child_for_each_trial(grid, shared_project):
    client = shared_project.mlflow()
    (parent,) = mlflow_runs(client, id="swept")
    children = [assert_mirrored(client, trial) for trial in grid.trials]
    assert {child.data.tags["mlflow.parentRunId"] for child in children} == {parent.info.run_id}
    assert children[1].info.run_name == "1 optimizer=adam lr=0.01 seed=1"
    assert parent.data.params["optimizer.lr"] == "0.01,0.001"
    assert parent.data.metrics["best/val/loss"] == grid.state["best"]["value"]
    assert parent.data.tags["trialrun.best.optimizer"] == "adam"
    names = {each.path for each in client.list_artifacts(parent.info.run_id)}
    assert {"report.html", "trials.csv", "best.yaml"} <= names
    ranked = sorted(children, key=lambda child: child.data.tags["trialrun.rank"])
    assert [child.info.run_name.split()[0] for child in ranked] == by_mean(grid)
    for text in (ranked[-1].data.tags["trialrun.mean"], "runner-up", "test/accuracy"):
        assert text in parent.data.tags["mlflow.note.content"]
    (model,) = client.search_logged_models([parent.info.experiment_id])
    assert model.source_run_id == children[grid.state["winner"]["trial"]].info.run_id
    assert shared_project("show", children[3].info.run_id, "--json").json["id"] == "swept/3"


@pytest.mark.slow
def test_the_closing_link_shows_the_winner_its_margin_and_its_curves(grid, shared_project, page):
    port = unused_port()
    running = shared_project.start("ui", "--port", port)
    running.until(lambda: "Ctrl-C" in running.read("err"))
    page.set_viewport_size({"width": 1400, "height": 900})
    assert "trialrun ui prints its link" in grid.done.err
    page.goto(re.search(rf"http://\S+:{port}/\S+", shared_project("resume", "swept").err)[0])
    links = page.get_by_role("link", name=re.compile(r"^\d optimizer="))
    links.nth(7).wait_for()
    rows = sorted(links.all(), key=lambda link: link.bounding_box()["y"])
    assert [link.inner_text().split()[0] for link in rows] == by_mean(grid)
    table = page.locator(".ag-root").bounding_box()
    for column in ("tags.`trialrun.mean`", "params.`optimizer.lr`", "params.`seed`"):
        box = page.locator(f'.ag-header-cell[col-id="{column}"]').bounding_box()
        assert box["x"] + box["width"] <= table["x"] + table["width"]

    page.locator("label:has(input[value=CHART])").click()
    page.locator(".js-plotly-plot path.js-line").first.wait_for(state="attached")
    titles = page.get_by_role("heading", name=re.compile("loss|step")).all_inner_texts()
    assert titles[:2] == ["train/data_loss", "val/loss"]

    page.get_by_role("link", name=re.compile(f"^{grid.state['winner']['trial']} ")).click()
    with page.expect_popup() as opened:
        page.get_by_role("link", name="loss", exact=True).click()
    opened.value.locator(".js-plotly-plot .scatterlayer .trace").nth(1).wait_for(
        state="attached", timeout=90_000
    )
    running.signal(signal.SIGINT)


@pytest.mark.slow
def test_the_report_stands_alone(grid, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((grid.path / "report.html").as_uri())
    assert page.locator(".ranking tbody tr").count() == 4
    assert page.locator(".bar").count() == 2
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 7
    assert page.locator(".legend li").first.inner_text() == "1. optimizer=adam optimizer.lr=0.01"
    assert len([url for url in requests if not url.startswith("data:")]) == 1


@pytest.mark.slow
def test_a_sweep_is_listed_and_deleted_whole(grid, shared_project, project):
    shutil.copytree(shared_project.home, project.home)
    assert "8/8 trials" in project("runs").out
    assert "Delete all of swept" in project("delete", "swept/1", "-y", code=2).err
    assert "Resume its sweep" in project("resume", "swept/1", code=2).err
    project("delete", "swept", "-y")
    assert not mlflow_runs(project.mlflow())
    assert len(mlflow_runs(shared_project.mlflow())) == 9


@pytest.mark.slow
def test_from_a_script_without_a_main_guard_twice(project):
    script = project.write(
        "script.py",
        f"""
        import sys
        sys.path.append({str(ROOT)!r})
        import trialrun

        fixed = {{"train.steps": 40, "tracking.mode": "offline"}}
        for rates in ("0.01,0.0001", "0.0001,0.02"):
            result = trialrun.sweep(fixed | {{"optimizer.lr": rates}})
            tried = list(result.trials["optimizer.lr"])
            print(result.status, tried, result.best_settings, result.best_trial.step)
        print("tensorflow" in sys.modules)
        """,
    )
    output = subprocess.check_output([sys.executable, script], cwd=project.path, text=True)
    assert output.splitlines() == [
        "finished [0.01, 0.0001] {'optimizer.lr': 0.01} 40",
        "finished [0.0001, 0.02] {'optimizer.lr': 0.02} 40",
        "False",
    ]
