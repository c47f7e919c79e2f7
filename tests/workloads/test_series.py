"""data=series: frequencies, splits by time, missing and repeated times, and what is forecast."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from runner.core.source import SPLITS
from runner.core.task import Prediction
from runner.errors import ConfigError, DataError
from runner.serving.predicting import predict
from runner.serving.signature import Signature
from runner.workloads.forecasts.task import Forecast
from tests.samples import source_of

DAYS = pd.DataFrame({"when": pd.date_range("2024-01-01", periods=100), "y": np.arange(100.0)})


@pytest.fixture
def read(tmp_path):
    def read(table, **settings):
        table.to_csv(file := tmp_path / "t.csv", index=False)
        return source_of("series", file, **{"time": "when", "target": "y", "horizon": 3} | settings)

    return read


def unscaled(source, split):
    """The first target's windows and horizons in its own units, and what was observed."""
    batch = next(source.batches(split, 10_000))
    scale, mean = batch["scale"][:, :1], batch["mean"][:, :1]
    x, y = ((batch[key][..., 0] * scale + mean).round(2) for key in ("inputs", "targets"))
    return x, y, batch["observed"][..., 0] == 1


def forecast(source, history, warn=pytest.fail, network=np.asarray):
    """The network is given the last value, repeated."""
    (horizon, targets), shape = source.spec.output_shape, source.spec.input_shape
    encoding = json.loads(json.dumps(source.encoding))
    decoding = Forecast(source.spec).decoding
    signature = Signature(
        inputs={"shape": shape}, outputs={}, classes=[], encoding=encoding, decoding=decoding
    )
    (frame,) = predict(
        lambda x: network(x[:, -1:, :targets].repeat(horizon, 1)), signature, history, (), warn
    )
    return frame


TIMES = {
    "every hour": pd.date_range("2024-01-01 00:30", periods=103, freq="h"),
    "every 15 minutes": pd.date_range("2024-01-01", periods=103, freq="15min"),
    "every day": pd.date_range("2024-03-01", periods=103, tz="UTC"),
    "every business day": pd.bdate_range("2024-01-04", periods=103),
    "every hour, 40 times a week": pd.date_range("2024-01-01", periods=202, freq="bh"),
    "every week": pd.date_range("2024-01-07", periods=103, freq="W"),
    "every 4 weeks": pd.date_range("2024-01-07", periods=103, freq="4W"),
    "every month": pd.date_range("2010-01-31", periods=103, freq="ME"),
    "every month ": pd.date_range("2010-01-01", periods=103, freq="BME"),
    "every month  ": pd.date_range("2010-01-01", periods=103, freq="MS") + pd.Timedelta(days=14),
    "every quarter": pd.date_range("1990-01-01", periods=103, freq="QS"),
    "every year": pd.date_range("1900-01-01", periods=103, freq="YS"),
    "in steps of 1": pd.Index(range(1900, 2003)),
    "in steps of 3600": pd.Index(1_700_000_000 + 3600 * np.arange(103)),
    "in steps of 0.1": pd.Index(np.arange(103) / 10),
    "every month   ": pd.date_range("2010-08", periods=103, freq="MS").strftime("%Y%m").astype(int),
}


@pytest.mark.parametrize("name", TIMES)
def test_the_frequency_is_found_in_unsorted_rows_and_continued(read, name):
    times = TIMES[name]
    table = pd.DataFrame({"when": times[:-3], "y": np.arange(len(times) - 3) + 0.5})
    shuffled = table.drop(7).sample(frac=1, random_state=0)
    source = read(shuffled, window=6)
    assert f"time: when, {name.strip()}" in source.notes
    assert source.notes[-1].startswith("1 missing step filled")
    found = forecast(source, shuffled)
    assert list(found["when"]) == list(times[-3:])
    assert list(found["prediction"]) == pytest.approx([table["y"].iloc[-1]] * 3)


def test_dates_written_as_one_number_are_dates(read):
    assert (
        "time: when, every day" in read(DAYS.assign(when=DAYS["when"].dt.strftime("%Y%m%d"))).notes
    )


@pytest.mark.parametrize(
    ("times", "following"),
    [
        (pd.period_range("2000Q1", periods=80, freq="Q").strftime("%YQ%q"), "2020-01-01"),
        (pd.period_range("2000Q2", periods=80, freq="Q").strftime("Q%q %Y"), "2020-04-01"),
        (pd.date_range("2020-01-06", periods=80, freq="7D").strftime("%G-W%V"), "2021-07-19"),
    ],
)
def test_quarters_and_weeks_are_times_and_otherwise_categories(read, times, following):
    table = pd.DataFrame({"when": times, "y": range(80), "again": times[:4].repeat(20)})
    source = read(table)
    assert forecast(source, table, lambda text: None)["when"][0] == pd.Timestamp(following)
    assert [column["kind"] for column in source.encoding["columns"]] == ["category"]


def test_business_days_trained_in_summer_time_are_continued_in_winter(read):
    times = pd.bdate_range("2024-04-01", "2024-12-20", tz="Europe/London")
    table = pd.DataFrame({"when": times, "y": range(len(times))})
    assert forecast(read(table[:120]), table[-30:])["when"][0] == pd.Timestamp(
        "2024-12-23", tz="UTC"
    )


def test_a_series_keeps_its_scale_when_pandas_respells_its_name(read, tmp_path):
    source = read(
        pd.concat([DAYS.assign(shop="007"), DAYS.assign(shop="8", y=-DAYS["y"])]), group="shop"
    )
    found = forecast(source, pd.read_csv(tmp_path / "t.csv"), network=np.zeros_like)
    assert found.groupby("shop")["prediction"].last().to_dict() == {7: 34.5, 8: -34.5}


def test_jitter_is_tolerated_and_an_irregular_time_is_named(read):
    jitter = pd.to_timedelta(np.random.default_rng(0).integers(-20, 20, 100), "s")
    table = DAYS.assign(when=pd.date_range("2024-01-01", periods=100, freq="h") + jitter)
    assert read(table).notes[1:2] == ["time: when, every hour"]
    table.loc[40, "when"] += pd.Timedelta(minutes=27)
    with pytest.raises(DataError, match="line 42: when comes every hour"):
        read(table)


@pytest.mark.parametrize(
    ("frequency", "rows", "horizon", "window"),
    [("h", 3000, 24, 336), ("D", 400, 7, 28), ("MS", 144, 12, 36), ("MS", 60, 6, 12)],
)
def test_the_default_window_is_whole_seasons_that_leave_examples(
    read, frequency, rows, horizon, window
):
    times = pd.date_range("2000-01-01", periods=rows, freq=frequency)
    source = read(pd.DataFrame({"when": times, "y": range(rows)}), horizon=horizon)
    assert source.spec.input_shape == (window, 1)


def test_each_splits_targets_fill_its_own_period_and_follow_their_window(read):
    source = read(DAYS, window=5)
    for split, (first, last) in zip(SPLITS, [(5, 69), (70, 84), (85, 99)], strict=True):
        x, y, _ = unscaled(source, split)
        assert (y.min(), y.max()) == (first, last)
        assert (np.diff(np.hstack([x, y])) == 1).all()
    assert source.encoding["mean"] == [[34.5]]


def test_series_are_cut_at_the_same_times_and_never_mixed(read):
    late = DAYS[40:].assign(y=DAYS["y"] + 1000, shop="b", item=1)
    table = pd.concat([DAYS[:90].assign(shop="a", item=1), late, DAYS[:4].assign(shop="a", item=2)])
    source = read(table, window=5, group=["shop", "item"])
    days = []
    for split in SPLITS:
        x, y, _ = unscaled(source, split)
        assert (np.diff(np.hstack([x, y])) == 1).all()
        days.append(y % 1000)
    assert days[0].max() < days[1].min() < days[1].max() < days[2].min()
    assert "1 of 3 series, such as shop=a, item=2, are left out" in source.warnings[-1]

    warnings, new = [], late.assign(shop="new", y=late["y"] * 2)
    found = forecast(source, pd.concat([table, new]), warnings.append).groupby("shop").last()
    assert list(found["prediction"]) == pytest.approx([89, 1099, 2198])
    assert list(found["when"].astype(str)) == ["2024-04-02", "2024-04-12", "2024-04-12"]
    assert "new was not seen in training" in warnings[0]
    assert "1 of 4 series get no forecast: shop=a, item=2" in warnings[1]


def test_short_gaps_take_the_value_before_and_long_ones_cut_the_windows(read):
    table = DAYS.drop([10, *range(30, 40)])
    table.loc[11, "y"] = np.nan
    source = read(table, window=5)
    x, y, observed = unscaled(source, "train")
    assert [8, 9, 9, 9, 12] in x.tolist()
    assert list(observed[(y == 9).all(1)][0]) == [True, False, False]
    assert not ((x[:, 0] < 30) & (y[:, -1] >= 40)).any()
    assert source.notes[-1].startswith("2 missing steps filled")
    assert "from 2024-01-30 to 2024-02-10" in source.warnings[0]
    with pytest.raises(DataError, match=r"ends with 2 steps .* needs 5"):
        forecast(source, table[table["y"] < 42])


def test_repeated_times_are_named_or_merged(read):
    table = pd.concat([DAYS, DAYS[20:21]])
    with pytest.raises(
        DataError, match=r"2024-01-21 is repeated .*line 22 and .*line 102.*data.group"
    ):
        read(table)
    assert [19, 40, 21] in unscaled(read(table, repeated="sum", window=5), "train")[1].tolist()


def test_other_columns_follow_the_targets_and_are_needed_to_forecast(read):
    table = DAYS.assign(z=-DAYS["y"], sky=["sun", "rain"] * 50, heat=DAYS["y"] % 3 + 0.5)
    source = read(table, target=["y", "z"], window=4)
    assert source.spec.input_shape == (4, 5)
    assert list(next(source.batches("train", 1))["inputs"][0, :, -1]) == [1, 0, 1, 0]
    found = forecast(source, table).iloc[0]
    assert list(found[["prediction_y", "prediction_z"]]) == pytest.approx([99, -99])
    with pytest.raises(DataError, match="lacks sky"):
        forecast(source, table.drop(columns="sky"))


@pytest.mark.parametrize(("lowest", "mae"), [(0, 92), (-1, 1000)])
def test_a_target_that_is_never_negative_is_not_scored_or_forecast_so(read, lowest, mae):
    source = read(table := DAYS.assign(y=DAYS["y"].replace(0, lowest)))
    task, batch = Forecast(source.spec), next(source.batches("test", 100))
    outputs = batch["targets"] - 1000 / batch["scale"][:, None]
    assert task.score([Prediction(batch, outputs, None)])["mae"] == pytest.approx(mae, rel=1e-4)
    found = forecast(source, table, network=lambda x: x - 100)["prediction"]
    assert (np.sign(found) == lowest).all()


def test_a_negative_history_lifts_the_floor_only_for_its_own_series(read):
    table = pd.concat([DAYS.assign(shop=shop) for shop in "ab"], ignore_index=True)
    source = read(table, group="shop")
    table.loc[190, "y"] = -1
    found = forecast(source, table, network=lambda x: x - 100)["prediction"]
    assert list(np.sign(found)) == [0, 0, 0, -1, -1, -1]


def test_memory_does_not_grow_with_the_window(read):
    table, peaks = pd.DataFrame({"when": range(5000), "y": np.sin(np.arange(5000))}), []
    for window in (10, 1000):
        tracemalloc.start()
        read(table, window=window)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (DAYS, {"window": 90}, "no train example.*Lower data.window"),
        (DAYS, {"horizon": 60}, "no train example.*data.horizon"),
        (DAYS, {"group": "when"}, "different columns"),
        (DAYS.assign(when="soon"), {}, "soon is not a date"),
        (DAYS.assign(y=1), {}, "y never varies"),
        (DAYS.assign(y="high"), {}, "high is not a number"),
        (DAYS.assign(when=DAYS["when"].mask(DAYS["y"] == 3)), {}, "line 5: when is empty"),
    ],
)
def test_what_cannot_be_forecast_is_refused(read, table, settings, message):
    with pytest.raises((ConfigError, DataError), match=message):
        read(table, **settings)
