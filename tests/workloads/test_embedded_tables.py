"""A table as a model that embeds it gets it: in training, to predict, and inside a SavedModel."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

from runner.core.batch import nest
from runner.errors import ConfigError
from runner.serving.inputs import Request
from runner.serving.predicting import encoder_of
from runner.serving.signature import Signature
from runner.workloads.tables.columns import LIMIT, calendar_parts, terms_of
from runner.workloads.tables.raw_endpoint import raw_endpoint
from tests.samples import reviews, source_of, whole

TABLE = reviews()


@pytest.fixture
def read(tmp_path):
    def read(table, **settings):
        table.to_csv(tmp_path / "t.csv", index=False)
        return source_of(
            "csv", tmp_path / "t.csv", **{"target": "stars", "embeds": True} | settings
        )

    return read


def column(source, name):
    return next(found for found in source.encoding["columns"] if found["name"] == name)


def signature(source):
    encoding = json.loads(json.dumps(source.encoding))
    return Signature(inputs={}, outputs={}, classes=[], encoding=encoding, decoding={"kind": ""})


def to_predict(source, table, warn=print):
    return next(encoder_of(signature(source)).batches(table, Request(warn))).values


def in_scripts(alphabet):
    return ["".join(row) for row in np.random.default_rng(0).choice(list(alphabet), (240, 12))]


def test_the_header_says_what_each_column_was_taken_for(read):
    source = read(TABLE.assign(ticket=[f"T{row}" for row in TABLE.index]))
    assert source.notes[1:] == [
        "numbers: items, price",
        "dates: bought",
        "categories: shop (3)",
        f"text: review ({len(column(source, 'review')['terms'])} terms)",
        "with missing values: items, review",
        "left out: ticket (an id)",
    ]


def test_the_terms_of_a_text():
    ((owners, terms),) = terms_of(pa.array(["No, 東京!", "ÉTÉ"]), letters=False)
    assert terms.filter(owners == 0).to_pylist() == [
        *("no", ",", "東", "京", "!"),
        *("no ,", ", 東", "東 京", "京 !"),
    ]
    ((_, terms),) = terms_of(pa.array(["ÉTÉ"]), letters=True)
    assert sorted(terms.to_pylist()) == sorted(["été", "#<ét", "#été", "#té>", "#<été", "#été>"])


@pytest.mark.parametrize("alphabet", ["東京大阪の天気は晴れ", "สวัสดีครับ"])
def test_text_without_spaces_is_recognised(read, alphabet):
    table = TABLE[["stars"]].assign(message=in_scripts(alphabet))
    assert alphabet[0] in column(read(table), "message")["terms"]
    with pytest.raises(ConfigError, match=r"message \(free text\).*use experiment=table"):
        read(table, embeds=False)


def test_a_declared_type_overrules_the_guess_about_text(read):
    source = read(TABLE, types={"review": "category", "shop": "text"})
    assert [column(source, name)["kind"] for name in ("review", "shop")] == ["category", "text"]


def test_only_the_training_rows_are_learned_from(read):
    first, changed = read(TABLE, split_by="random"), TABLE.copy()
    held_out = np.concatenate([first.rows["val"], first.rows["test"]])
    changed.loc[held_out, ["review", "shop", "price"]] = ["zebra and zebra", "moon", 1e9]
    second = read(changed, split_by="random")
    assert second.encoding == first.encoding
    assert second.digest != first.digest
    assert np.abs(whole(second, "test")["inputs/numbers"]).max() <= LIMIT


def test_categories_have_no_limit_and_the_rare_ones_share_a_code(read):
    names = [f"user{row % 300}" for row in range(3000)] + [f"guest{row}" for row in range(4000)]
    source = read(pd.DataFrame({"who": names, "stars": ["few", "many"] * 3500}))
    asked = pd.DataFrame({"who": [*names[:300], "guest1", "guest2", "stranger"]})
    codes = to_predict(source, asked)["codes"][:, 0]
    assert len(set(codes[:300])) > 250
    assert len(set(codes[300:])) == 1


def test_only_a_number_whose_values_mean_more_than_their_size_gets_codes(read):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"age": random.integers(40, size=900), "hour": random.integers(24, size=900)}
    )
    table["sales"] = table["age"] + 30 * table["hour"].isin([8, 17]) + random.normal(0, 5, 900)
    source = read(table, target="sales")
    assert [column(source, name)["common"] for name in ("age", "hour")] == [[], [*range(24)]]


def test_the_calendar_is_that_of_pandas():
    times = pd.date_range("1890-01-01", "2110-01-01", freq="4111min")
    parts = calendar_parts(((times - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy())
    expected = [times.month - 1, times.day - 1, times.day_of_week, times.hour]
    np.testing.assert_array_equal(list(parts.values()), expected)


def test_a_date_gives_only_the_parts_that_come_round_again(read):
    assert column(read(TABLE), "bought")["calendar"] == ["month", "day", "weekday"]
    fortnight = pd.date_range("2024-01-25", periods=len(TABLE), freq="90min")
    assert column(read(TABLE.assign(bought=fortnight)), "bought")["calendar"] == ["weekday", "hour"]


def test_a_row_is_encoded_to_predict_as_it_was_to_train(read):
    source = read(TABLE)
    trained, warnings = whole(source, "test"), []
    found = to_predict(source, TABLE.iloc[trained["index"]], warnings.append)
    np.testing.assert_equal(found, nest(trained, "inputs"))
    assert not warnings
    alone = to_predict(source, TABLE.iloc[[5]])
    assert not alone["terms"].any()
    assert not alone["term_weights"].any()


@pytest.mark.slow
def test_the_raw_endpoint_encodes_as_python_does(read):
    table = TABLE.assign(note=in_scripts("東京の天気\uff0c\uff21สวัดำÉ😀 "))
    table.loc[::7, "note"] = "extraordinarily_uncharacteristicallyoverlong " + table["review"]
    source, new = read(table), table[:50].copy()
    new.loc[:2, "review"] = ["n/a", " LOVELY\u200b\tbox ", "quite new words"]
    new.loc[:1, "shop"], new.loc[:1, "bought"], new.loc[0, "items"] = ["moon", ""], None, 99
    given = {name: tf.constant(list(new[name].fillna(""))) for name in ("review", "shop", "note")}
    given |= {name: tf.constant(new[name]) for name in ("items", "price")}
    given["bought"] = tf.constant((pd.to_datetime(new["bought"]) - pd.Timestamp(0)).dt.days)
    raw, specs = raw_endpoint(lambda inputs: inputs, signature(source))
    found = tf.function(raw, input_signature=specs, autograph=False)(given)["outputs"]
    expected = to_predict(source, new)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-5, err_msg=name)
