"""Small data sets of the kinds that users bring, and sources opened on them without a run."""

import numpy as np
import pandas as pd
from PIL import Image

from runner.config.settings import Target
from runner.config.tree import from_yaml
from runner.core.source import Context
from runner.factory.parts import open_source
from tests.harness import ROOT

FRUITS = ("apple", "pear", "pêche")
ON_FRUIT = ("data=csv", "data.path=fruit.csv", "data.target=fruit", "data.drop=grams")
BRIEFLY = ("train.batch_size=16", "train.steps=40", "train.eval_every=20", "optimizer.lr=0.03")


def fruit(rows=120, seed=0):
    """The fruit follows from its width, and its weight from its width and its farm."""
    random = np.random.default_rng(seed)
    kind, farm = np.arange(rows) % 3, random.integers(2, size=rows)
    width = (5 + 2 * kind + random.normal(0, 0.3, rows)).round(2)
    table = pd.DataFrame(
        {
            "lot": [f"L{7 * each}" for each in range(rows)],
            "farm": np.array(["Nord", "Süd"])[farm],
            "picked": (np.datetime64("2024-01-01") + random.permutation(rows)).astype(str),
            "width": width,
            "sugar": random.uniform(5, 15, rows).round(1),
            "grams": (1000 + 100 * width + 200 * farm).round(1),
            "fruit": np.array(FRUITS)[kind],
        }
    )
    table.loc[3::10, "sugar"] = np.nan
    return table


def reviews(rows=240, seed=0):
    """The stars follow from a word in the review, and the price from the shop and the weekday."""
    random = np.random.default_rng(seed)
    liked, shop = np.arange(rows) % 2, random.integers(3, size=rows)
    days = np.datetime64("2023-01-02") + random.integers(700, size=rows)
    filler = random.choice(["the", "box", "came", "today", "Süß", "and", "it's", "so"], (rows, 5))
    verdicts = np.array(["awful!", "lovely."])[liked]
    table = pd.DataFrame(
        {
            "review": [" ".join(words) for words in np.column_stack([filler, verdicts])],
            "shop": np.array(["north", "south", "web"])[shop],
            "bought": days.astype(str),
            "items": random.integers(1, 6, rows).astype(float),
            "price": (10.0 * shop + 5 * ~np.is_busday(days) * random.random(rows)).round(2),
            "stars": np.array(["few", "many"])[liked],
        }
    )
    table.loc[3::10, "items"] = table.loc[5::40, "review"] = np.nan
    return table


def write_images(folder, count=12, side=8):
    """A folder for each of two colours."""
    random = np.random.default_rng(0)
    for name, channel in {"blue": 2, "red": 0}.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = random.integers(80, size=(side, side, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def source_of(kind, path, wanted=None, embeds=False, pinned=(), **settings):
    """What `data=KIND data.path=PATH` opens."""
    shipped = from_yaml((ROOT / f"conf/data/{kind}.yaml").read_text())
    return open_source(
        Target(**shipped | {"path": path and str(path)} | settings),
        Context(wanted, pinned=dict(pinned), embeds_columns=embeds),
    )


def whole(source, split):
    batches = list(source.batches(split, 50))
    return {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}


ON_CHURN = ("data=csv", "data.path=churn.csv", "data.target=left", "data.drop=spent")


def churn(rows=600, seed=0):
    """One in five leaves, mostly for the `fee` and a little for the `plan`. The rest is noise."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(rows, 3)).round(3), columns=["age", "fee", "calls"])
    table["plan"] = random.choice(["basic", "family", "pro"], rows)
    table["town"] = random.choice(["Ayr", "Bath", "Cork", "Deal"], rows)
    table.loc[[1, 2, 3], "town"] = ["Ely", "Fife", "Gort"]  # Some folds never train on these.
    risk = 1.5 * table.fee + (table.plan == "basic") - 2.2
    table["left"] = np.where(random.logistic(size=rows) < risk, "yes", "no")
    table["spent"] = np.exp(3 + table.fee / 2 + random.normal(0, 0.1, rows)).round(2)
    return table
