"""A row gets the same prediction by every route, whatever rows come with it."""

import csv
import io
import json
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.errors import DataError
from runner.serving.predicting import predict
from runner.serving.pyfunc import _Served
from runner.serving.signature import Signature
from runner.workloads.tables import delimited
from tests.artifacts.test_using_models import serving
from tests.samples import source_of

ADVICE = "dtype=str, keep_default_na=False"
CATEGORIES = ["None", "NA", "", "008.45", "8.45", "01", "1", "1e3", "Average", "true", "TRUE", "no"]
CATEGORIES += ["oak", "Oak", "-", "+", "a, b"]
NUMBERS = ["1.234", "237.333", "240.000", "1,234", "5,5", "2.5", "17", "", "NA", "None", "1e2"]
DATES = ["01/02/2024", "25/01/2024", "01/25/2024", "2024-03-04", "4 Mar 2024", ""]


def write(file, rows, names=("kind", "size", "day", "y"), separator=","):
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=separator).writerows([names[: len(rows[0])], *rows])
    return file


def trained_on(file, **settings):
    """A signature for a network whose outputs are its inputs, so that nothing hides a change."""
    source = source_of("csv", file, target="y", val_fraction=0, test_fraction=0, **settings)
    return Signature(
        inputs={"shape": source.spec.input_shape},
        outputs={"shape": source.spec.input_shape},
        classes=[],
        encoding=json.loads(json.dumps(source.encoding)),
        decoding={"kind": "outputs"},
    )


def inputs(signature, raw, **stated):
    """The network's inputs, and the warnings."""
    warned = []
    frames = list(predict(np.asarray, signature, raw, (), warned.append, stated))
    return pd.concat(frames).to_numpy(), " ".join(warned)


def served(signature, frame):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        found = _Served(np.asarray, signature).predict(frame).to_numpy()
    return found, " ".join(str(warning.message) for warning in warned)


@given(
    categories=st.lists(st.sampled_from(CATEGORIES), min_size=2, max_size=5, unique=True),
    sizes=st.sampled_from([["2.5", "17", ""], ["5,5", "17"], ["237.333", "1.234.567"]]),
    day=st.sampled_from(DATES[1:3]),
    is_declared=st.booleans(),
    separator=st.sampled_from(",;\t"),
    data=st.data(),
)
@pytest.mark.slow
def test_a_row_means_the_same_alone_in_company_and_by_every_route(
    tmp_path, categories, sizes, day, is_declared, separator, data
):
    days = [day, DATES[0]]
    training = [
        (categories[i % len(categories)], sizes[i % len(sizes)], days[i % 2], i) for i in range(30)
    ]
    types = {"kind": "category"} if is_declared else {}
    file = write(tmp_path / "train.csv", training, separator=";")
    signature = trained_on(file, types=types)
    is_category = any(c["kind"] == "category" for c in signature.encoding["columns"])
    kinds = categories + CATEGORIES if is_category else categories
    row = st.tuples(*map(st.sampled_from, (kinds, NUMBERS, DATES))).filter(any)
    rows = data.draw(st.lists(row, min_size=1, max_size=4))

    alone = [inputs(signature, write(tmp_path / "one.csv", [row]))[0] for row in rows]
    file = write(tmp_path / "new.csv", rows, separator=separator)
    try:
        expected, _ = inputs(signature, file)
    except DataError as error:
        assert "can be read in two ways" in str(error)  # noqa: PT017
        return
    np.testing.assert_array_equal(expected, np.vstack(alone))
    as_text = pd.read_csv(file, sep=separator, dtype=str, keep_default_na=False)
    for route in (partial(inputs, signature), partial(served, signature)):
        np.testing.assert_array_equal(route(as_text)[0], expected)
        try:
            found, _ = route(as_text.assign(kind=pd.read_csv(file, sep=separator)["kind"]))
        except DataError as error:
            assert ADVICE in str(error)  # noqa: PT017
        else:
            np.testing.assert_array_equal(found, expected)


@pytest.fixture
def cars(tmp_path):
    rows = [("Average", "300.000", "27/01/1970", 2), ("None", "100.000", "25/01/1970", 1)]
    return trained_on(write(tmp_path / "cars.csv", rows, separator=";"), decimal="comma")


def test_a_new_file_is_read_by_the_stored_formats_unless_it_mixes_them(cars, tmp_path):
    rows = [("None", "237.500", "01/02/1970"), ("Average", "1.5", "01/27/1970")]
    alone = [inputs(cars, write(tmp_path / "new.csv", [row])) for row in rows]
    assert np.allclose([found[0] for found, _ in alone], [[6, 0, 1, 0.375], [1, 1, 0, -1.999985]])
    assert "totals" not in alone[1][1]
    file = write(tmp_path / "new.csv", rows)
    with pytest.raises(DataError, match=r"line 2, column size: 237\.500 .* --decimal"):
        inputs(cars, file)
    with pytest.raises(DataError, match=r"line 2, column day: 01/02/1970 .* --day-first"):
        inputs(cars, file, decimal="point")
    stated, _ = inputs(cars, file, decimal="point", day_first=False)
    assert np.allclose(stated[0], [-24, 0, 1, -1.997625])


def test_what_pandas_did_is_undone_or_refused(cars, tmp_path):
    file = write(tmp_path / "new.csv", [("Average", "237.333", "01/02/1970")])
    assert np.array_equal(served(cars, pd.read_csv(file))[0], inputs(cars, file)[0])
    for row, doubt in [
        (("None", "237.333"), "NaN could be the category None"),
        (("Average", "237.500"), "237.5 could be 237500"),
    ]:
        with pytest.raises(DataError, match=f"{doubt}.*{ADVICE}"):
            served(cars, pd.read_csv(write(file, [(*row, "01/02/1970")])))
    codes = trained_on(
        write(file, [("007", 0.5), ("01", 1.5), ("001", 2.5)], ("kind", "y")), categories="kind"
    )
    found, warned = served(codes, pd.DataFrame({"kind": [7]}))
    assert (found.tolist(), warned) == (served(codes, {"kind": ["007"]})[0].tolist(), "")
    with pytest.raises(DataError, match=r"row 2, column kind: 1 could be the category 0+1 or 0+1"):
        served(codes, pd.DataFrame({"kind": [7, 1]}))


def test_a_file_without_a_header_or_a_target_is_read_by_position(tmp_path):
    (file := tmp_path / "t.csv").write_text("a,1,10\nb,3,30\n")
    signature = trained_on(file, names=["y", "p", "q"])
    file.write_text("3,10\n1,30\n")
    assert inputs(signature, file)[0].tolist() == [[1, -1], [-1, 1]]


def test_no_route_skips_a_table_in_silence(tmp_path):
    rows = [("oak", 1, "2024-01-01", 1.5), ("ash", 2, "2024-01-02", 2.5)]
    signature = trained_on(file := write(tmp_path / "t.csv", rows))
    (folder := tmp_path / "new").mkdir()
    with pd.ExcelWriter(folder / "b.xlsx", engine="openpyxl") as writer:
        for sheet in ("May", "June"):
            pd.read_csv(file).to_excel(writer, sheet_name=sheet, index=False)
    (folder / "~$b.xlsx").write_bytes(b"\x05Excel")
    with pytest.raises(DataError, match=r"May, June\. .*--sheet=all"):
        inputs(signature, folder)
    assert len(inputs(signature, folder, sheet="all")[0]) == 4

    write(folder / "a.csv", rows)
    with pytest.raises(DataError, match=r"new/\*\.csv, .*new/\*\.xlsx, or both"):
        inputs(signature, folder)
    with pytest.raises(DataError, match=r"holds both a\.csv and b\.xlsx"):
        source_of("csv", file, target="y", val_path=str(folder), test_fraction=0)


def test_predictions_begin_before_the_file_has_been_read(cars, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK", 200)
    monkeypatch.setattr("runner.serving.inputs._ROWS_IN_A_FRAME", 10)
    rows = [("None", "1", "01/02/1970")] * 50 + [("None", "far", "01/02/1970")]
    frames = predict(np.asarray, cars, write(tmp_path / "new.csv", rows), (), print)
    assert len(next(frames)) < 50
    with pytest.raises(DataError, match="line 52, column size"):
        list(frames)


@pytest.mark.slow
@pytest.mark.parametrize("types", [{}, {"kind": "category"}])
def test_the_saved_models_raw_endpoint_applies_the_schema(tmp_path, types):
    import tensorflow as tf

    from runner.workloads.tables.raw_endpoint import raw_endpoint

    known = ["None", "008.45", "01", "oak", "true", "+", "-", ""]
    training = [
        (kind, ["1", "2", ""][i % 3], ["Yes", "no"][i % 2], i) for i, kind in enumerate(known)
    ]
    names = ("kind", "size", "sold", "y")
    signature = trained_on(write(tmp_path / "t.csv", training, names), types=types, missing=[-9])
    kinds = [*CATEGORIES, " oak ", "OAK.", "-9", "?"]
    sold = (["true", "0", "YES", "maybe", ""] * 5)[: len(kinds)]
    sizes = ([1.5, -9, np.nan, -999] * 6)[: len(kinds)]
    file = write(tmp_path / "new.csv", list(zip(kinds, sizes, sold, strict=True)), names)
    raw, specs = raw_endpoint(tf.identity, signature)
    given = {"kind": kinds, "size": np.array(sizes), "sold": sold}
    found = tf.function(raw, input_signature=specs)(given)["outputs"]
    np.testing.assert_allclose(found, inputs(signature, file)[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("decoding", "outputs", "prediction"),
    [
        ({"kind": "class"}, [[0, 1], [1, 0]], [b"b", b"a"]),
        ({"kind": "class"}, [[1], [-1]], [b"b", b"a"]),
        ({"kind": "class", "threshold": 0.8, "threshold_class": 1}, [[1], [2]], [b"a", b"b"]),
        ({"kind": "labels", "threshold": [0.6, 0.8]}, [[1, 1], [0, 2]], [[1, 0], [0, 1]]),
        (
            {"kind": "value", "scale": [2], "mean": [1], "non_negative": [True]},
            [[1], [-1]],
            [[3], [0]],
        ),
        ({"kind": "value", "scale": [1], "mean": [0], "log_shift": [1]}, [[0]], [[0]]),
    ],
)
def test_the_raw_endpoint_decodes_each_kind_of_output(tmp_path, decoding, outputs, prediction):
    import tensorflow as tf

    from runner.workloads.tables.raw_endpoint import raw_endpoint

    signature = trained_on(write(tmp_path / "t.csv", [(0.5, 0), (1.5, 1)], ("size", "y")))
    signature = replace(signature, classes=["a", "b"], decoding=decoding)
    raw, specs = raw_endpoint(lambda _: tf.constant(outputs, tf.float32), signature)
    found = tf.function(raw, input_signature=specs, autograph=False)({"size": np.ones(2)})
    assert found["prediction"].numpy().tolist() == prediction


@pytest.mark.slow
def test_a_run_its_logged_model_and_its_server_agree(tracked, tmp_path_factory):
    kinds = ["None", "008.45", "V57"]
    rows = [(kinds[i % 3], f"{100 + i}.333", f"{i % 28 + 1:02}/02/2024", i % 3) for i in range(60)]
    file = write(tracked.path / "t.csv", rows, separator=";")
    data = ("data=csv", "data.path=t.csv", "data.target=y", "data.decimal=comma")
    run = tracked(*data, "train.steps=5", "train.batch_size=8", "tracking.register=codes")
    new = write(tracked.path / "new.csv", [row[:3] for row in rows[:3]])
    expected = pd.read_csv(io.StringIO(tracked("predict", run.id, file).out)).iloc[:3, 1:]

    (version,) = tracked.mlflow().search_model_versions("name = 'codes'")
    model = tracked.load_version(version)
    with pytest.raises(Exception, match=ADVICE):  # The model has its own copy of DataError.
        model.predict(pd.read_csv(new))
    found = model.predict(pd.read_csv(new, keep_default_na=False))
    assert np.allclose(found.iloc[:, 1:], expected, atol=1e-6)
    as_text = pd.read_csv(new, dtype=str, keep_default_na=False).to_json(orient="records")
    with serving(tracked, "models:/codes/1", tmp_path_factory.mktemp("server")) as ask:
        found = ask(write(new, [row[:3] for row in rows[1:3]]).read_text(), "text/csv")
        assert np.allclose(found.iloc[:, 1:], expected[1:], atol=1e-6)
        found = ask(f'{{"dataframe_records": {as_text}}}', "application/json")
        assert np.allclose(found.iloc[:, 1:], expected, atol=1e-6)
