"""data=series: frequencies, splits by time, missing and repeated times, and what is forecast."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from models.forecaster import forecaster
from runner.artifacts.signature import stored_spec
from runner.core.batch import nest
from runner.core.source import SPLITS, ModelNeeds
from runner.core.task import Prediction
from runner.errors import ConfigError, DataError
from runner.serving.predicting import predict
from runner.serving.signature import Signature
from runner.store import migrate
from runner.training.scorers import example_losses
from runner.workloads.forecasts.task import Forecast
from tests.samples import source_of, whole

DAYS = pd.DataFrame({"when": pd.date_range("2024-01-01", periods=100), "y": np.arange(100.0)})
PLAIN = {"widths": [], "dropout": 0, "mixes": 1, "lasso": 0}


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


def forecast(source, history, warn=pytest.fail, network=np.asarray, seen=None):
    """The network is given the last value, repeated. `seen` collects the model's inputs."""
    spec, (horizon, targets) = source.spec, source.spec.output_shape
    signature = Signature(
        inputs={"fields": {key: field._asdict() for key, field in spec.input_fields.items()}},
        outputs={},
        classes=[],
        encoding=json.loads(json.dumps(source.encoding)),
        decoding=Forecast(spec).decoding,
        spec=stored_spec(spec),
    )

    def model(inputs):
        if seen is not None:
            seen.append(inputs)
        last = (inputs["history"] if spec.table else inputs)[:, -1:, :targets].repeat(horizon, 1)
        return network(np.stack([last * np.nan, last], 1) if spec.table else last)

    (frame,) = predict(model, signature, history, (), warn)
    return frame


def noisy(times, **columns):
    noise = np.random.default_rng(0).normal(50, 1, len(times)).round(2)
    return pd.DataFrame({"when": times, "y": noise, **columns})


def days_of_months(*days):
    every = pd.date_range("2015-01-01", "2021-02-28")
    return every[
        every.day.isin(days) | (every.is_month_end & (days[-1] > 28) & (every.day < days[-1]))
    ]


def in_zone(zone, frequency, end, count=400):
    return pd.date_range(end=end, periods=count, freq=frequency, tz=zone)


def as_digits(frequency, pattern):
    return pd.period_range(end="2024-01-01", periods=103, freq=frequency).strftime(pattern)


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
    "every week ": pd.date_range(end="2021-01-04", periods=103, freq="7D")
    .strftime("%G%V")
    .astype(int),
    "every quarter ": as_digits("Q", "%Y%q"),
    "every day     ": as_digits("D", "%Y%m%d"),
    "every hour  ": as_digits("h", "%Y%m%d%H"),
    "every minute": as_digits("min", "%Y%m%d%H%M"),
    "every second": as_digits("s", "%Y%m%d%H%M%S"),
    "in steps of 60": pd.Index(1_801_010_100 + 60 * np.arange(103)),
    "on days 1, 15 of each month": days_of_months(1, 15),
    "on days 15, 31 of each month": days_of_months(15, 31),
    "on days 10, 20, 30 of each month": days_of_months(10, 20, 30),
    # The clocks change within each of these forecasts.
    "every day ": in_zone("Europe/Berlin", "D", "2023-10-30"),
    "every day  ": in_zone("America/New_York", "D", "2024-03-11"),
    "every month    ": in_zone("Europe/London", "MS", "2023-05-01", 103),
    "every hour ": in_zone("Europe/Berlin", "h", "2023-10-29 03:00", 6000),
    "every 6 hours": in_zone("Australia/Sydney", "6h", "2023-10-01 08:00", 900),
    "every day   ": in_zone("Asia/Kolkata", "D", "2024-03-11"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TIMES)
def test_the_frequency_is_found_in_unsorted_rows_and_continued(read, name):
    times = TIMES[name]
    table = pd.DataFrame({"when": times[:-3], "y": np.arange(len(times) - 3) + 0.5})
    shuffled = table.drop(7).sample(frac=1, random_state=0)
    source = read(shuffled, window=6)
    assert f"time: when, {name.strip()}" in source.notes
    assert source.notes[-1].startswith("1 missing step")
    found = forecast(source, shuffled)
    assert list(map(str, found["when"])) == list(map(str, times[-3:]))
    assert list(found["prediction"]) == pytest.approx([table["y"].iloc[-1]] * 3)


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
    found = forecast(read(table[:120]), table[-30:])
    assert str(found["when"][0]) == "2024-12-23 00:00:00+00:00"


HOURS = pd.date_range(end="2024-02-01 01:00", periods=203, freq="h")
HALF_HOURS = pd.date_range(end="2024-02-01 00:30", periods=203, freq="30min")
MONTHS = pd.date_range(end="2024-02-01", periods=103, freq="MS")
WEEKS = pd.date_range(end="2021-01-11", periods=103, freq="7D").isocalendar()
PARTS = {
    "hour": {"date": HOURS.normalize(), "hour": HOURS.hour},
    "hour ending": {"date": HOURS.normalize(), "hour": HOURS.hour + 1},
    "digits": {"date": HOURS.strftime("%Y%m%d"), "hour": HOURS.strftime("%I %p")},
    "time of day": {"date": HALF_HOURS.normalize(), "at": HALF_HOURS.strftime("%H:%M")},
    "period": {
        "date": HALF_HOURS.normalize(),
        "n": HALF_HOURS.hour * 2 + HALF_HOURS.minute // 30 + 1,
    },
    "four": {"a": HOURS.year, "b": HOURS.month, "c": HOURS.day, "d": HOURS.hour},
    "month": {"year": MONTHS.year, "month": MONTHS.month},
    "month's name": {"year": MONTHS.year, "m": MONTHS.strftime("%b")},
    "quarter": {"year": np.arange(102) // 4 + 1990, "q": [f"Q{n % 4 + 1}" for n in range(102)]},
    "week": {"year": WEEKS["year"].to_numpy(int), "wk": WEEKS["week"].to_numpy(int)},
}


@pytest.mark.parametrize("name", PARTS)
def test_a_time_in_several_columns_is_continued_in_those(read, name):
    times = pd.DataFrame(PARTS[name])
    table = times.assign(y=range(len(times)))[:-3]
    source = read(table, time=list(times))
    assert not any("missing" in note or "other inputs" in note for note in source.notes)
    found = forecast(source, table)
    assert found[list(times)].astype(str).values.tolist() == times[-3:].astype(str).values.tolist()


def test_a_week_or_a_month_that_does_not_exist_is_named(read):
    table = pd.DataFrame(PARTS["month"]).assign(y=range(103))
    table.loc[5, "month"] = 13
    with pytest.raises(DataError, match="line 7: there is no such year and month"):
        read(table, time=["year", "month"])
    with pytest.raises(ConfigError, match="largest unit first"):
        read(table, time=["month", "year"])


def test_the_hour_that_local_clocks_repeat_is_merged_and_no_other(read):
    table = noisy(in_zone("Europe/Berlin", "30min", "2023-11-05", 900).tz_localize(None))
    assert "repeated times merged by their mean: 2" in read(table).notes
    with pytest.raises(DataError, match="2023-10-28 02:00:00 is repeated"):
        read(table.assign(when=table["when"] - pd.Timedelta(days=1)))


def test_one_saturday_adds_no_saturdays(read):
    table = noisy(pd.bdate_range("2023-01-02", "2023-06-30").append(pd.to_datetime(["2023-03-11"])))
    source = read(table)
    assert source.notes[-1] == "rows left out at unusual times, such as 2023-03-11: 1"
    assert list(forecast(source, table)["when"].dt.day_name()) == ["Monday", "Tuesday", "Wednesday"]


@pytest.mark.parametrize(
    ("row", "time"), [(40, "2024-05-10"), (99, "2042-04-09"), (0, "2004-01-01")]
)
def test_a_mistyped_time_is_named_and_a_day_after_a_closure_is_not(read, row, time):
    table = DAYS.copy()
    table.loc[row, "when"] = time
    with pytest.raises(DataError, match=f"line {row + 2}: when {time} is .* from every other"):
        read(table)
    found = forecast(read(DAYS), DAYS.drop(range(69, 99)))
    assert found["when"][0] == pd.Timestamp("2024-04-10")


def test_one_misspelt_name_joins_the_series_whose_gap_it_fills(read):
    table = pd.concat([DAYS.assign(shop=shop) for shop in ("north", "shop 11")], ignore_index=True)
    table.loc[[30, 199], "shop"] = "nroth", "shop 12"
    source = read(table, group="shop")
    assert "shop=nroth is taken for shop=north, whose gap it fills" in source.notes
    found = forecast(source, table, lambda text: None)
    assert list(found["shop"].unique()) == ["north", "shop 11", "shop 12"]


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
    [("h", 3000, 24, 336), ("D", 400, 7, 28), ("MS", 144, 12, 36), ("MS", 36, 6, 12)],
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
    source = read(table, window=5, group=["shop", "item"], max_gap=0)
    days = []
    for split in SPLITS:
        x, y, _ = unscaled(source, split)
        assert (np.diff(np.hstack([x, y])) == 1).all()
        days.append(y % 1000)
    assert days[0].max() < days[1].min() < days[1].max() < days[2].min()
    assert not source.warnings

    warnings, new = [], late.assign(shop="new", y=late["y"] * 2)
    found = forecast(source, pd.concat([table, new[-2:]]), warnings.append)[2::3]
    assert list(found["prediction"]) == pytest.approx([89, 3, 1099, 2198])
    assert list(found["when"].dt.strftime("%m-%d")) == ["04-02", "01-07", "04-12", "04-12"]
    assert ["new was not seen in training" in warning for warning in warnings] == [True]


def test_every_window_is_scored_on_the_same_examples(read):
    starts = {"old": 0, "later": 50, "new": 72}
    table = pd.concat(noisy(DAYS["when"], shop=shop)[start:] for shop, start in starts.items())
    short, long = (read(table, window=size, group="shop", embeds=True) for size in (7, 63))
    for split in ("val", "test"):
        ours, theirs = whole(short, split), whole(long, split)
        for key in ("index", "targets", "observed", "mean", "scale", "mase_unit", "naive"):
            np.testing.assert_array_equal(ours[key], theirs[key])
    assert len(np.unique(whole(long, "val")["mean"])) == 3


def test_a_gap_is_masked_and_neither_cuts_the_history_nor_copies_the_last_value(read):
    weekly = DAYS.assign(y=DAYS["y"] % 7 * 10 + DAYS["y"] / 10)
    table, seen = weekly.drop(range(86, 96)), []
    source = read(table, window=28, embeds=True)
    assert source.notes[-1].startswith("10 missing steps")
    assert str(forecast(source, table, seen=seen)["when"][0].date()) == "2024-04-10"
    history = seen[0]["history"][0, :, 0] * source.encoding["scale"][0] + source.encoding["mean"][0]
    assert list(history) == pytest.approx(list(weekly["y"][-28:]), abs=1.5)
    assert list(np.flatnonzero(seen[0]["observed"] == 0) + 72) == list(range(86, 96))
    assert not whole(source, "test")["observed"].all()


def test_with_a_max_gap_short_gaps_take_the_value_before_and_long_ones_cut_the_windows(read):
    table = DAYS.drop([10, *range(30, 40)])
    table.loc[11, "y"] = np.nan
    x, y, observed = unscaled(read(table, window=5, max_gap=5), "train")
    assert [8, 9, 9, 9, 12] in x.tolist()
    assert list(observed[(y == 9).all(1)][0]) == [True, False, False]
    assert not ((x[:, 0] < 30) & (y[:, -1] >= 40)).any()


def test_a_models_own_step_gets_no_target_that_is_missing(read):
    source = read(DAYS.drop([20, 75, 92]), window=5)
    own = source.for_model(ModelNeeds(has_own_step=True))
    assert own.stream(step=0, batch_size=16, seed=0).take(5)["observed"].all()
    for split in SPLITS:
        assert whole(own, split)["observed"].all()
        assert not whole(source, split)["observed"].all()


def test_absent_rows_that_may_mean_zero_are_asked_about(read):
    sold = np.random.default_rng(0).poisson([[0.8], [9]], (2, 100))
    table = pd.concat(DAYS.assign(item=item, y=y) for item, y in zip("ab", sold, strict=True))
    table = table[(table["y"] > 0) & ((table["item"] == "b") | (table["when"] < "2024-04-05"))]
    with pytest.raises(ConfigError, match=r"item=a.*data.absent=zero.*data.absent=missing"):
        read(table, group="item")
    source = read(table, group="item", absent="zero", window=5)
    assert list(sold[0, 20:23]) in unscaled(source, "train")[1].tolist()
    found = forecast(source, table).groupby("item").first()
    assert (found["when"] == "2024-04-10").all()
    assert found["prediction"]["a"] == pytest.approx(0, abs=1e-6)
    assert unscaled(read(table, group="item", absent="missing"), "train")[0].min() > 0
    assert "missing steps" in read(noisy(DAYS["when"]).sample(70, random_state=0)).notes[-1]


def test_columns_that_the_rows_to_forecast_have_are_known_ahead(read):
    table, seen = noisy(DAYS["when"], promo=DAYS["y"] % 9 // 8, heat=DAYS["y"] % 5 + 0.5), []
    table.loc[97:, ["y", "heat"]] = np.nan
    source = read(table, window=7, embeds=True)
    assert source.notes[-1] == "known ahead: promo"
    forecast(source, table, seen=seen)
    assert list(seen[0]["known"][0, :, 0] > 0) == list(table["promo"][-10:] > 0)
    with pytest.raises(DataError, match="needs promo for the 3 steps"):
        forecast(source, table[:97])
    assert read(table[:97], embeds=True, known="heat").notes[-1] == "known ahead: heat"


def test_the_calendar_gives_inputs_only_for_days_that_stand_out(read):
    table, seen = noisy(pd.date_range("2019-01-01", "2023-12-23")), []
    assert not read(table, embeds=True).encoding["windows"]["calendar"]
    when = table["when"].dt
    table["y"] += (
        9 * (when.day == 1) + 5 * when.day_of_week - 20 * (when.strftime("%m%d") == "1225")
    )
    source = read(table, embeds=True)
    calendar = source.encoding["windows"]["calendar"]
    assert calendar == {"day of the month": [0], "day of the year": [11 * 31 + 24]}
    forecast(source, table, seen=seen)
    assert seen[0]["known"][0, -3:].tolist() == [[0, 0], [0, 1], [0, 0]]


def test_months_are_inputs_only_where_the_window_holds_no_year(read):
    table = noisy(pd.date_range("2019-01-07", periods=260, freq="7D"))
    table["y"] += 30 * np.sin(np.arange(260) * np.pi / 26)
    for window, parts in ((26, ["month"]), (52, [])):
        assert (
            list(read(table, window=window, embeds=True).encoding["windows"]["calendar"]) == parts
        )


def test_the_scored_network_learns_from_the_training_period_alone_and_the_other_from_all(read):
    source = read(DAYS, window=5, embeds=True)
    batch = source.stream(step=0, batch_size=64, seed=0).take(9)
    days = (batch["targets"] * batch["scale"][..., None] + batch["mean"][..., None]).round()
    counts = batch["networks"] * batch["observed"][..., None, :, 0] > 0
    assert [days[..., 0][counts[:, :, index]].max() for index in (0, 1)] == [69, 99]
    assert not whole(source, "test")["networks"][:, 1].any()
    later = source.stream(step=4, batch_size=64, seed=0).take(5)
    np.testing.assert_array_equal(later["index"], batch["index"][4:])


def score_baseline(source, split):
    task, batch = Forecast(source.spec), whole(source, split)
    outputs = task.baseline(batch)
    losses = example_losses(task, batch, outputs)
    return task.score([Prediction(batch, outputs, losses)]) | {"loss": losses}


def test_the_baseline_is_seasonal_and_mase_is_in_its_training_errors(read):
    table = DAYS.assign(y=DAYS["y"] % 7 * 10 + DAYS["y"] + (DAYS["y"] - 69).clip(0))
    scores = score_baseline(read(table, window=2), "test")
    assert (scores["mae"], scores["mase"]) == pytest.approx((14, 2), rel=1e-4)


@pytest.mark.parametrize("embeds", [False, True])
@pytest.mark.parametrize("early", [0, 1])
def test_an_item_that_hardly_sold_in_training_counts_like_the_others(read, embeds, early):
    new = noisy(DAYS["when"], item="new").assign(y=lambda t: t["y"] * 24 * (t.index > 74))
    new.loc[9, "y"] = early
    source = read(pd.concat([noisy(DAYS["when"], item="a"), new]), group="item", embeds=embeds)
    usual, launched = score_baseline(source, "val")["loss"].reshape(2, -1).mean(1)
    assert launched < 3 * usual


def test_an_item_that_never_sold_is_forecast_at_zero_and_counts_like_the_others(read):
    sold = noisy(DAYS["when"], item="a", promo=DAYS["y"] % 9 // 8)
    table = pd.concat([sold, sold.assign(item="unsold", y=0)])
    source = read(table, group="item", known="promo", embeds=True)
    batch, model = whole(source, "test"), forecaster(source.spec, **PLAIN)
    model.set_weights([np.ones_like(weights) for weights in model.get_weights()])
    usual, unsold = np.split(model(nest(batch, "inputs")).numpy(), 2)
    assert usual.all()
    assert not unsold.any()
    assert batch["mase_unit"][-1] == 1


def test_three_years_forecast_a_fourth_without_a_test_split(read):
    source = read(noisy(MONTHS[:36]), horizon=12, embeds=True)
    assert (source.size("val"), source.size("test"), source.spec.input_shape[0]) == (1, 0, 12)
    assert source.warnings == ["no test split, since the data is too short for horizon=12."]


def test_repeated_times_are_named_or_merged(read):
    assert read(pd.concat([DAYS, DAYS[20:21]])).digest == read(DAYS).digest
    table = pd.concat([DAYS, DAYS[20:21].assign(y=22)])
    with pytest.raises(
        DataError, match=r"2024-01-21 is repeated .*line 22 and .*line 102.*data.group"
    ):
        read(table)
    assert [19, 42, 21] in unscaled(read(table, repeated="sum", window=5), "train")[1].tolist()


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
        (DAYS, {"known": "y"}, "data.known needs model=forecaster"),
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


def test_the_split_that_a_run_stores_is_of_times_whatever_the_window_or_the_rows_order(read):
    shops = pd.concat([DAYS.assign(shop="a"), DAYS.assign(shop="b")])
    for window, table in ((5, shops), (20, shops[::-1])):
        codes = read(table, group="shop", window=window).split_codes
        assert codes.tolist() == [0] * 70 + [1] * 15 + [2] * 15


@pytest.mark.parametrize("swing", [0, 100])
def test_the_forecaster_starts_as_the_mean_season_only_where_that_beats_the_last_value(read, swing):
    table = noisy(DAYS["when"])
    table["y"] = (table["y"] - 50).cumsum() + swing * (DAYS["y"] % 7)
    source = read(table, window=16, horizon=9, embeds=True)
    history = (inputs := nest(whole(source, "test"), "inputs"))["history"]
    found = forecaster(source.spec, **PLAIN)(inputs)
    usual = (history[:, 2:9] + history[:, 9:]) / 2
    wanted = usual[:, np.arange(9) % 7] if swing else history[:, [-1] * 9]
    np.testing.assert_allclose(found, np.stack([wanted] * 2, 1), atol=1e-5)


def test_an_earlier_releases_run_keeps_the_steps_that_one_saturday_gave_it(read, tmp_path):
    table = noisy(pd.bdate_range("2023-01-02", "2023-06-30").append(pd.to_datetime(["2023-03-11"])))
    encoding = read(table).encoding
    encoding["frequency"]["slots"] = six_days = [0, 1, 2, 4, 5, 6]
    stored = {
        "encoding": encoding,
        "spec": {"target": "value"},
        "settings": {"data": {"target": "y"}},
    }
    pins = migrate._table_pins(stored)
    source = source_of(
        "series", tmp_path / "t.csv", pinned=pins, time="when", target="y", horizon=3
    )
    assert source.encoding["frequency"]["slots"] == six_days
    assert not any("left out at" in note for note in source.notes)


def test_an_earlier_releases_run_reads_its_cells_as_it_did(read, tmp_path):
    table = noisy(TIMES["every week "])
    table.loc[[9, 40], "y"] = -999
    assert read(table).spec.target_min[0] > 0
    schema = [{"name": name, "kind": "number"} for name in table]
    pins = {"schema": schema, "columns": {}}
    source = source_of(
        "series", tmp_path / "t.csv", pinned=pins, time="when", target="y", horizon=3, max_gap=5
    )
    assert (source.spec.target_min, source.pins) == ((-999,), pins)
    assert "time: when, in steps of 1" in source.notes
