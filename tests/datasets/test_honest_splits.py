"""Examples that give each other's targets away stay together, and no others do."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from runner.core.source import Context
from runner.datasets.splits import split_rows
from runner.errors import ConfigError
from tests.samples import source_of, whole


def open_table(folder, frame, **settings):
    frame.to_csv(folder / "t.csv", index=False)
    return source_of("csv", folder / "t.csv", **{"target": "y"} | settings)


def noise(random, rows, columns=5):
    return pd.DataFrame(random.normal(size=(rows, columns)).round(3)).add_prefix("x")


def coins(random, rows):
    return random.choice(["heads", "tails"], rows)


def repeated(random, jitter=0.0, times=6):
    frame = noise(random, 200).assign(y=coins(random, 200))
    frame = frame.loc[frame.index.repeat(times)]
    columns = frame.columns[:-1]
    frame[columns] += jitter * random.normal(size=frame[columns].shape)
    return frame.round(4)


def grouped(random, name, jitter=0.3, spell="P{:03}".format):
    frame = repeated(random, jitter)
    return frame.assign(**{name: list(map(spell, frame.index))})


def takes(random):
    frame = repeated(random, 0.3)
    return frame.assign(recording=[f"S{n:03}_{row % 6}" for row, n in enumerate(frame.index)])


def visits(random):
    """Only two of the measurements change from one visit to the next."""
    return (
        repeated(random).round(1).assign(**noise(random, 1200, 2).add_prefix("new").to_dict("list"))
    )


def walks(random, rows=1200):
    """Each toss of the coin holds for ten rows."""
    return noise(random, rows).cumsum().round(3).assign(y=coins(random, rows // 10).repeat(10))


def dated(random, rows=1200):
    return walks(random, rows).assign(date=pd.date_range("2020-01-01", periods=rows))


def shops(random):
    parts = [dated(random, 200).assign(shop=shop) for shop in "abcdefgh"]
    return pd.concat(parts).sort_values("date")


def panel(random):
    parts = [walks(random, 60).assign(line=line, t=np.arange(60)) for line in "abcdefghijklmnop"]
    return pd.concat(parts)


def shuffled(make):
    return lambda random: make(random).sample(frac=1, random_state=random)


RELATED = {
    "copies": (shuffled(repeated), {}),
    "numbered copies": (lambda r: repeated(r).assign(row_id=np.arange(1200)), {}),
    "dated copies": (lambda r: shuffled(repeated)(r).assign(on=dated(r).date.to_numpy()), {}),
    "near copies": (shuffled(lambda r: repeated(r, 0.05)), {}),
    "patients": (shuffled(lambda r: grouped(r, "patient_id")), {}),
    "numbered customers": (lambda r: grouped(r, "CustomerID", spell=int), {}),
    "codes of any name": (shuffled(lambda r: grouped(r, "Tier")), {}),
    "numbers of any name": (shuffled(lambda r: grouped(r, "Tier", spell=int)), {}),
    "dropped patients": (shuffled(lambda r: grouped(r, "patient")), {"drop": ["patient"]}),
    "dropped codes of any name": (shuffled(lambda r: grouped(r, "Tier")), {"drop": ["Tier"]}),
    "numbered takes": (shuffled(takes), {}),
    "visits without an id": (shuffled(visits), {}),
    "days": (dated, {}),
    "shuffled days": (shuffled(dated), {}),
    "dropped days": (shuffled(dated), {"drop": ["date"]}),
    "numbered days": (lambda r: walks(r).assign(day=np.arange(1200)), {}),
    "dropped days of any name": (
        shuffled(lambda r: dated(r).rename(columns={"date": "Datum"})),
        {"drop": ["Datum"]},
    ),
    "days in digits": (
        shuffled(lambda r: walks(r).assign(day=dated(r).date.dt.strftime("%Y%m%d"))),
        {},
    ),
    "uneven Unix times": (
        shuffled(lambda r: walks(r).assign(epoch=1.6e9 + r.integers(1, 99, 1200).cumsum())),
        {},
    ),
    "shops": (shops, {}),
    "shuffled short series": (shuffled(panel), {}),
}
IN_DOUBT = {
    "rows in order": (walks, "data.split_by=order", {"split_by": "order"}),
    "a clock of any name": (
        lambda r: walks(r).assign(mileage=np.arange(1200) / 4),
        "data.split_by=order",
        {"split_by": "order"},
    ),
    "bursts": (lambda r: repeated(r, 0.3), "data.split_by=order", {"split_by": "order"}),
    "long numbers": (
        shuffled(lambda r: grouped(r, "Konto", spell=lambda n: 100_000 + 9137 * n)),
        "data.group=Konto",
        {"group": "Konto"},
    ),
    "a product that has one label": (
        shuffled(lambda r: grouped(r, "product_id")),
        "data.group=product_id",
        {"group": "product_id"},
    ),
    "words that decide the label": (
        shuffled(lambda r: grouped(r, "farm", 5, lambda n: f"Hof{97 + n % 26:c}{97 + n // 26:c}")),
        "data.group=farm",
        {"group": "farm"},
    ),
    "an id of anything": (
        lambda r: grouped(r, "batch_id", jitter=5),
        "data.group=batch_id",
        {"group": "batch_id"},
    ),
}


def memorised_accuracy(source):
    """That of a model which knows the training examples by heart, and gives the nearest's class."""
    train, test = whole(source, "train"), whole(source, "test")
    distances = np.square(train["inputs"]).sum(1) - 2 * test["inputs"] @ train["inputs"].T
    return (train["targets"][distances.argmin(1)] == test["targets"]).mean()


@pytest.mark.parametrize("kind", RELATED)
def test_labels_that_depend_on_nothing_are_scored_at_chance(tmp_path, kind):
    make, settings = RELATED[kind]
    frames = [make(np.random.default_rng(seed)) for seed in range(3)]
    scores = [memorised_accuracy(open_table(tmp_path, one, **settings)) for one in frames]
    assert np.mean(scores) < 0.63
    assert memorised_accuracy(open_table(tmp_path, frames[0], split_by="random", **settings)) > 0.7


@pytest.mark.parametrize("kind", IN_DOUBT)
def test_a_file_that_leaves_doubt_stops_and_names_each_reading(tmp_path, kind):
    make, advice, settings = IN_DOUBT[kind]
    frames = [make(np.random.default_rng(seed)) for seed in range(3)]
    for frame in frames:
        with pytest.raises(ConfigError, match=rf"{advice} .*\n.*data.split_by=random"):
            open_table(tmp_path, frame)
    scores = [memorised_accuracy(open_table(tmp_path, one, **settings)) for one in frames]
    assert np.mean(scores) < 0.63


@pytest.mark.parametrize("jitter", [0, 0.3])
def test_a_dozen_machines_are_kept_whole_or_asked_about(tmp_path, jitter):
    random = np.random.default_rng(0)
    frame = noise(random, 12).assign(y=["a", "b"] * 6).loc[np.arange(360) % 12]
    frame.iloc[:, :5] += jitter * random.normal(size=(360, 5))
    if jitter:
        with pytest.raises(ConfigError, match=r"data\.group=machine"):
            open_table(tmp_path, frame.assign(machine=frame.index))
    else:
        codes = pd.Series(open_table(tmp_path, frame).split_codes)
        assert codes.groupby(frame.index).nunique().max() == 1


def test_a_series_whose_class_changes_once_is_not_taken_for_a_sorted_table(tmp_path):
    frame = dated(np.random.default_rng(0)).assign(y=np.repeat(["runs", "fails"], 600))
    with pytest.raises(ConfigError, match="as in a time series"):
        open_table(tmp_path, frame)


def priced(random, rows=1000):
    frame = noise(random, rows, 1)
    frame = frame.assign(x1=frame.x0 + random.normal(0, 0.2, rows), x2=frame.x0**3)
    return frame.assign(y=frame.x0 + random.normal(0, 0.2, rows))


def by_category(name, spell):
    def make(random):
        codes, places = random.integers(60, size=1000), noise(random, 60, 3)
        frame = places.iloc[codes].assign(size=random.normal(size=1000))
        return frame.assign(**{name: list(map(spell, codes))}, y=frame.x0 + 0.3 * frame["size"])

    return make


def grid(random):
    frame = pd.DataFrame(random.integers(6, size=(1000, 3))).add_prefix("x")
    return frame.assign(y=frame.sum(axis=1) > 7)


UNRELATED = {
    "sorted by the target": lambda r: priced(r).sort_values("y"),
    "sorted by a feature": lambda r: priced(r).sort_values("x1"),
    "sorted by the class": lambda r: priced(r).sort_values("y").eval("y = y > 0"),
    "sorted by the year": lambda r: priced(r).eval("year = 2000 + x0 // 0.2").sort_values("year"),
    "sorted by two columns": lambda r: (
        priced(r).assign(band=r.choice(list("abcde"), 1000)).sort_values(["band", "x0"])
    ),
    "sorted by a column that is gone": lambda r: priced(r).sort_values("x0")[["x1", "y"]],
    "sorted by the city": lambda r: by_category("city", "Town {}".format)(r).sort_values("city"),
    "postcodes": by_category("postcode", "AB{} 1XY".format),
    "a quantity that ends in id": lambda r: priced(r).eval("humid = 50 + x0 // 0.1"),
    "an age": lambda r: priced(r).eval("age = 50 + x0 // 0.1"),
    "a duration": lambda r: priced(r).rename(columns={"x0": "time"}),
    "dates that say nothing": lambda r: priced(r).assign(on=pd.date_range("2020", periods=1000)),
    "cities": by_category("city", "Town {}".format),
    "product types": by_category("ProductType", "T{}".format),
    "kinds of customer": lambda r: priced(r).assign(customer=r.choice(list("abcdef"), 1000)),
    "equal by chance": grid,
}


@pytest.mark.parametrize("kind", UNRELATED)
def test_an_ordinary_table_is_split_at_random(tmp_path, kind):
    frame = UNRELATED[kind](np.random.default_rng(0))
    found, plain = open_table(tmp_path, frame), open_table(tmp_path, frame, split_by="random")
    assert (found.digest, found.notes) == (plain.digest, plain.notes)


def test_a_dropped_spelling_of_the_target_does_not_hold_out_whole_classes(tmp_path):
    frame = grouped(np.random.default_rng(0), "label_id", spell=lambda n: n % 25)
    frame = frame.assign(y=frame.label_id.map("class {}".format))
    frame.iloc[:, :5] = np.random.default_rng(1).normal(size=(len(frame), 5))
    source = open_table(tmp_path, frame, drop=["label_id"])
    assert frame.y.iloc[source.rows["test"]].nunique() == 25


def test_folds_keep_groups_and_copies_whole_and_share_their_test_rows(tmp_path):
    frame = grouped(np.random.default_rng(0), "patient_id")
    frame = pd.concat([frame, frame[::12].assign(patient_id=lambda f: f.patient_id + "b")])
    tested, validated = open_table(tmp_path, frame).rows["test"], []
    for fold in range(4):
        source = open_table(tmp_path, frame, folds=4, fold=fold)
        assert pd.Series(source.split_codes).groupby(frame.index).nunique().max() == 1
        assert np.array_equal(source.rows["test"], tested)
        validated += source.rows["val"].tolist()
    assert sorted([*validated, *tested]) == list(range(len(frame)))
    with pytest.raises(ConfigError, match="follow each other in time"):
        open_table(tmp_path, dated(np.random.default_rng(0)), folds=4)


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("seed", range(5))
def test_a_rare_class_reaches_every_split(seed, size):
    groups = np.arange(1000) // size
    classes = np.isin(groups, [3, 70, 150]) + 2 * np.isin(groups, [9, 10, 11, 12])
    settings = {"split_seed": seed}
    rows = split_rows(Context(), {"train": 1000}, settings, strata=classes, groups=groups)
    assert [(len(one), len(set(classes[one]))) for one in rows.values()] == [
        (700, 3),
        (150, 3),
        (150, 3),
    ]


def test_a_split_with_one_class_says_what_cannot_be_scored(tmp_path):
    frame = noise(np.random.default_rng(0), 300).assign(y=np.arange(300) % 150 == 7)
    (warning,) = open_table(tmp_path, frame).warnings
    assert "val/auc cannot be computed" in warning


@pytest.mark.parametrize("width", [5, 300])
def test_copies_in_arrays_stay_together(tmp_path, width):
    random = np.random.default_rng(0)
    owners = random.integers(100, size=400)
    x = random.normal(size=(100, width)) * (random.random((100, width)) < 5 / width)
    np.savez(tmp_path / "a.npz", x=x[owners], y=owners % 2)
    codes = pd.Series(source_of("npz", tmp_path / "a.npz").split_codes)
    assert codes.groupby(owners).nunique().max() == 1
    assert codes.value_counts().min() > 50


@pytest.mark.parametrize(("kind", "suffix"), [("image_folder", "jpg"), ("masks", "png")])
def test_copies_of_an_image_stay_together_even_if_saved_again(tmp_path, kind, suffix):
    random = np.random.default_rng(0)
    for number in range(40):
        image = Image.fromarray(random.integers(256, size=(12, 12), dtype=np.uint8))
        for name in (f"{number:02}a.png", f"{number:02}b.{suffix}"):
            folder = "images" if kind == "masks" else "ab"[number // 20]
            (tmp_path / folder).mkdir(exist_ok=True)
            image.save(tmp_path / folder / name, quality=90)
            if kind == "masks":
                (tmp_path / "masks").mkdir(exist_ok=True)
                image.point(lambda value: value > 127).save(tmp_path / "masks" / name)
    codes = source_of(kind, tmp_path).split_codes
    assert (codes[::2].tolist(), len(set(codes))) == (codes[1::2].tolist(), 3)


def test_copies_in_a_given_test_file_are_counted(tmp_path):
    frame = priced(np.random.default_rng(0))
    frame[780:].to_csv(tmp_path / "test.csv", index=False)
    (warning,) = open_table(tmp_path, frame[:800], test_path=str(tmp_path / "test.csv")).warnings
    assert warning.startswith("20 of the 220 test examples")
