"""Digits that are no quantity, and odd cells that must not decide how a file is read."""

import io
import json
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import tensorflow as tf

from runner.config.settings import Target
from runner.config.tree import from_yaml
from runner.core.source import Context
from runner.errors import DataError
from runner.factory.parts import open_source
from runner.serving.inputs import Request
from runner.serving.predicting import encoder_of
from runner.store import migrate
from runner.workloads.tables.raw_endpoint import raw_endpoint
from tests.harness import ROOT
from tests.samples import fruit, source_of
from tests.workloads.test_embedded_tables import signature, to_predict
from tests.workloads.test_table_guesses import column, read, warned, workbook

__all__ = ["read"]

TABLE = fruit().drop(columns="lot")
TEXT = TABLE.to_csv(index=False)
CODES = [7_100_200_300_400_500_600 + number for number in range(6)]
CODED = TABLE.assign(batch=pd.array([*(CODES * 20)[1:], None], "Int64"))
AS_TEXT = CODED.astype({"batch": "string"})


def draws():
    return np.random.default_rng(0)


def as_json(table):
    records = table.astype(object).where(table.notna(), None).to_dict("records")
    return "\n".join(map(json.dumps, records))


CODED_FILES = {
    "csv": AS_TEXT.to_csv(index=False),
    "json": as_json(CODED),
    "parquet": CODED.astype({"batch": object}).to_parquet(),
    "excel": workbook(data=AS_TEXT),
}


@pytest.mark.parametrize("how", CODED_FILES)
def test_long_codes_are_exact_as_inputs_and_as_classes(read, how):
    names = list(map(str, CODES))
    assert column(read(CODED_FILES[how]), "batch")["categories"] == names
    assert list(read(CODED_FILES[how], target="batch").spec.classes) == names


def test_long_codes_mean_the_same_by_every_route(read, tmp_path):
    source = read(AS_TEXT[["batch", "fruit"]])
    rows, new = [*CODES, None], tmp_path / "new.parquet"
    pd.DataFrame({"batch": pd.Series(rows, dtype=object)}).to_parquet(new)
    frames = [pd.DataFrame({"batch": pd.Series(rows, dtype=kind)}) for kind in ("Int64", object)]
    for given in (new, *frames, {"batch": rows}):
        np.testing.assert_array_equal(to_predict(source, given), np.eye(7))
    kept = next(encoder_of(signature(source)).batches(new, Request(print, keep=["batch"]))).beside
    assert kept["batch"].tolist() == rows
    raw, _ = raw_endpoint(tf.identity, signature(source))
    found = raw({"batch": tf.constant([*map(str, CODES), ""])})["outputs"]
    np.testing.assert_array_equal(found, np.eye(7))
    with pytest.raises(DataError, match="a code that has lost digits"):
        to_predict(source, pd.DataFrame({"batch": rows}))


def test_codes_that_have_lost_digits_are_refused(read):
    rounded = CODED.astype({"batch": float})
    by_excel = TABLE.assign(batch="7.10020E+18")
    for content in (workbook(data=CODED), rounded.to_parquet(), rounded, by_excel):
        with pytest.raises(DataError, match=r"column batch: 7\.1002.* has lost digits"):
            read(content)
    assert read(rounded, drop="batch").digest == read(TEXT).digest


def test_long_numbers_are_codes_only_if_they_come_again(read):
    table = TABLE.assign(
        barcode=4_006_381_333_931 + np.arange(120) % 24,
        revenue=draws().integers(10**12, 10**13, 120),
        atoms=draws().uniform(1e20, 9e20, 120),
        seconds=1_700_000_040 + 3600 * (np.arange(120) % 6),
        sent_at=1_700_000_041 + 7 * (np.arange(120) % 6),
        sku=[10**11 + 1, 10**12 + 1] * 60,
    )
    source = read(table, split_by="random")
    codes = {one["name"] for one in source.encoding["columns"] if one["kind"] == "category"}
    assert (codes, len(source.encoding["columns"])) == ({"barcode", "farm", "sku"}, 11)
    assert len(read(table, target="barcode", split_by="random").spec.classes) == 24


@pytest.mark.parametrize(
    "markers", [[-999], [-200], [-9999, -99.9], [-999, -998], [99999], [-999.25], [65535]]
)
@pytest.mark.parametrize("name", ["width", "grams"])
def test_a_marker_among_readings_is_a_missing_value(read, name, markers):
    marked, empty = TABLE.copy(), TABLE.copy()
    marked.loc[:5, name], empty.loc[:5, name] = np.resize(markers, 6), np.nan
    source = read(marked)
    assert source.digest == read(empty).digest
    assert f"{markers[0]} as missing in {name}" in str(source.notes)
    np.testing.assert_array_equal(to_predict(source, marked), to_predict(source, empty))
    assert not column(read(marked, keep=markers), name)["has_gaps"]


@pytest.mark.parametrize(
    ("readings", "markers"),
    [
        (draws().normal(20, 5, 120), [-200]),
        (draws().normal(20, 5, 120), [9.96921e36]),
        (draws().normal(0, 250, 120), [-999] * 4),
        (np.arange(120) % 40 - 10, [-200] * 4),
    ],
)
def test_a_single_marker_or_one_near_the_readings_is_missing(read, readings, markers):
    marked = np.r_[markers, readings[len(markers) :]]
    empty = np.where(marked == markers[0], np.nan, marked)
    assert read(TABLE.assign(level=marked)).digest == read(TABLE.assign(level=empty)).digest


def test_another_column_settles_a_doubt_about_a_targets_marker(read):
    table = TABLE.assign(nox=draws().uniform(5, 900, 120))
    table.loc[:9, "nox"] = -200
    with pytest.raises(DataError, match=r"data\.missing=\[-200\]"):
        read(table, target="nox")
    table.loc[:9, "width"] = -200
    assert read(table, target="nox").spec.target_min[0] >= 5


@pytest.mark.parametrize("label", ["***", "y\ufffds"])
def test_one_odd_label_is_no_class(read, label):
    odd, empty = (TABLE.assign(fruit=[*(["yes", "no"] * 60)[1:], last]) for last in (label, None))
    source = read(odd)
    assert (source.spec.classes, source.digest) == (("no", "yes"), read(empty).digest)
    stars = TABLE.assign(fruit=["*", *(["**", "***"] * 60)[1:]])
    assert len(read(stars).spec.classes) == 3


@pytest.mark.parametrize("line", ["***", "-----", "\x1a"])
def test_a_last_line_without_letters_or_digits_is_no_row(read, line):
    assert read(TEXT + line).digest == read(TEXT).digest


def test_long_codes_under_the_name_of_a_time_are_codes(read):
    source = read(AS_TEXT.rename(columns={"batch": "batch_start"}))
    assert column(source, "batch_start")["categories"] == list(map(str, CODES))


def test_postcodes_are_codes_and_lines_of_code_are_not(read):
    table = TABLE.assign(zip=[60614, 94110, 10001] * 40, lines_of_code=1000 + np.arange(120) // 2)
    source = read(table, split_by="random")
    assert column(source, "zip")["categories"] == ["10001", "60614", "94110"]
    assert column(source, "lines_of_code")["kind"] == "number"


def test_large_classes_in_the_order_of_their_size_are_asked_about(read):
    labels = np.repeat(range(7), [400, 200, 120, 80, 60, 40, 30])
    with pytest.raises(DataError, match=r"task=regression.*task=classification"):
        read(pd.DataFrame({"x": draws().random(930), "y": labels}), target="y")


def test_a_usual_marker_is_known_though_training_had_none(read):
    source = read(TEXT)
    marked, empty = (to_predict(source, TABLE.assign(sugar=value)) for value in (-999, np.nan))
    np.testing.assert_array_equal(marked, empty)


@pytest.mark.parametrize(
    "values",
    [
        *(range(-200, 1000, 10), range(-30, 90), [*range(60, 100)] * 3, [0, 200, 210] * 40),
        [-122.4, -118.2, -87.6, -74.0, -73.9] * 24,  # Longitudes.
        [-200, -100, 0, 10, 20] * 24,
        [4.99, 9.99, 14.99, 99.99] * 30,
        [5, 10, 15, 20, 99] * 24,
        [*range(17)] * 7 + [97],
    ],
)
def test_an_ordinary_extreme_is_a_value(read, values):
    table = pd.concat([TABLE, TABLE]).assign(level=[*values] * 2)
    assert not column(read(table), "level")["has_gaps"]


def test_a_marker_in_a_target_is_left_out_or_asked_about(read):
    table = TABLE.copy()
    table.loc[:5, "width"] = -200
    assert read(table, target="width").spec.target_min[0] > 4
    table.loc[:5, "width"] = 99
    with pytest.raises(DataError, match=r"data\.missing=\[99\].*data\.keep=\[99\]"):
        read(table, target="width")
    assert read(table, target="width", missing=[99]).spec.target_mean[0] < 8
    assert read(table, target="width", keep=[99]).spec.target_mean[0] > 8


def test_a_forecast_learns_no_marker_and_no_stars(tmp_path):
    table = pd.DataFrame(
        {"year": range(1900, 2020), "level": TABLE["width"], "rain": TABLE["sugar"]}
    )

    def digest(marker, stars):
        odd = table.astype(object)
        odd.loc[[9, 40], "level"], odd.loc[119, ["level", "rain"]] = marker, stars
        odd.to_csv(tmp_path / "t.csv", index=False)
        return source_of(
            "series", tmp_path / "t.csv", time="year", target="level", horizon=2
        ).digest

    assert digest(-999, "***") == digest(None, None)


@pytest.mark.parametrize("stand_in", ["***", "--", "...", "#DIV/0!", "n.a."])
def test_a_stand_in_for_a_number_is_missing(read, stand_in):
    assert read(TABLE.to_csv(index=False, na_rep=stand_in)).digest == read(TEXT).digest
    stars = TABLE.assign(rating=["*", "**", "***"] * 40)
    assert column(read(stars), "rating")["categories"] == ["*", "**", "***"]


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("visits", draws().poisson(4, 600), "value"),
        ("y", draws().poisson(6, 600) * (np.arange(600) % 2), "value"),
        ("y", draws().geometric(0.4, 600), "value"),
        ("num_rooms", np.arange(600) % 4, "value"),
        ("y", np.arange(600) % 10, "class"),
        ("y", np.repeat(range(7), [200, 20, 150, 10, 190, 20, 10]), "class"),
        ("quality", draws().binomial(8, 0.5, 600), "class"),
        ("label", np.arange(600) % 26, "class"),
        ("class_num", np.arange(600) % 5, "class"),
        ("rating", np.repeat(range(1, 6), [40, 120, 300, 120, 20]), "class"),
    ],
)
def test_counts_are_not_classes(read, name, values, kind):
    table = pd.DataFrame({"x": draws().random(600), name: values})
    assert read(table, target=name).spec.target == kind


def test_classes_that_are_numbered_by_their_size_are_asked_about(read):
    table = TABLE.assign(fruit=np.repeat(range(7), [40, 28, 20, 14, 9, 5, 4]))
    with pytest.raises(DataError, match=r"task=regression.*task=classification"):
        read(table)


def test_a_few_counts_that_could_be_classes_are_asked_about(read):
    table = TABLE.assign(fruit=np.repeat(range(4), [70, 30, 14, 6]))
    with pytest.raises(DataError, match=r"task=regression.*task=classification"):
        read(table)
    assert [read(table, wanted=kind).spec.outputs for kind in ("value", "class")] == [1, 4]


def test_single_words_are_text_and_ids_are_not(read):
    stems = map("".join, draws().choice(["ka", "lo", "mi", "ru", "te", "vo"], (120, 4)))
    names = [stem + ("berg", "ini", "ova")[row % 3] for row, stem in enumerate(stems)]
    table = TABLE.assign(grower=names, crate=[f"{row * 7919:06x}" for row in range(120)])
    source = read(table, embeds=True)
    assert "#ova>" in column(source, "grower")["terms"]
    assert "left out: crate (an id)" in source.notes
    assert "leaves out the text in grower" in warned(read(table))


def test_what_one_hot_inputs_lose_is_said_once(read):
    table = pd.DataFrame(
        {"town": [f"t{row % 250}" for row in range(2000)], "fruit": ["a", "b"] * 1000}
    )
    source = read(table.assign(size=draws().random(2000)))
    assert "all but the 200 commonest categories of town" in warned(source)
    assert "experiment=table" not in warned(read(TEXT))


def test_a_frequent_na_is_a_class_unless_the_file_leaves_a_doubt(read):
    table = TABLE.assign(fruit=["high", "NA", "low"] * 40)
    assert read(table).spec.classes == ("NA", "high", "low")
    for doubtful in (
        table.to_csv(index=False, na_rep="NA"),
        table.replace({"high": "yes", "low": "no"}),
    ):
        with pytest.raises(DataError, match=r"data\.keep=\[NA\].*data\.missing=\[NA\]"):
            read(doubtful)
        assert [len(read(doubtful, **{key: "NA"}).spec.classes) for key in ("keep", "missing")] == [
            3,
            2,
        ]


def test_every_merged_spelling_is_listed(read):
    slips = ["Apple", "APPLE", "apple.", "Pear", "pear."]
    table = TABLE.assign(fruit=["apple", "pear"] * 55 + slips * 2)
    for source in (read(table), read(table, target="farm", val_fraction=0, test_fraction=0)):
        assert all(f"{slip} is taken for" in warned(source) for slip in slips)


def test_a_spreadsheets_serial_dates_are_dates_if_their_name_or_the_user_says_so(read):
    serials = (pd.to_datetime(TABLE["picked"]) - pd.Timestamp("1899-12-30")).dt.days
    dated = TABLE.rename(columns={"picked": "PickDate"})
    source = read(dated)
    for same in (dated.assign(PickDate=serials), dated.assign(PickDate=serials.astype(float))):
        assert read(same).digest == read(same.to_parquet()).digest == source.digest
        np.testing.assert_array_equal(to_predict(source, same), to_predict(source, dated))
    assert read(TABLE.assign(picked=serials), types={"picked": "date"}).digest == read(TEXT).digest
    assert (
        column(read(TABLE.assign(paid_to_date=serials // 2 * 2)), "paid_to_date")["kind"]
        == "number"
    )


@pytest.mark.parametrize("word", [b"\x8e\xf6\xb4\x89\xd3", b"caf\x81", "“x”".encode()])
def test_a_garbled_word_changes_only_its_own_cell(read, word):
    content = TEXT.encode("cp1252").replace(b"Nord", word, 1)
    found = column(read(content, val_fraction=0, test_fraction=0), "farm")["categories"]
    assert len(found) == 3
    assert {"Nord", "Süd"} < {*found}


def test_a_stray_byte_does_not_make_utf_8_another_encoding(read):
    content = TEXT.encode().replace(b"Nord", b"Caf\xe9", 1)
    found = column(read(content, val_fraction=0, test_fraction=0), "farm")["categories"]
    assert found == ["Caf\ufffd", "Nord", "Süd"]


def test_a_stated_encoding_that_garbles_a_column_is_refused(read):
    with pytest.raises(DataError, match=r"looks garbled.*data\.encoding"):
        read(TEXT.encode("cp1252"), encoding="utf-8")


def test_numbers_in_the_range_of_serial_dates_are_dates_only_by_their_name(read):
    numbers = draws().integers(40_000, 45_000, 120)
    source = read(TABLE.assign(salary=numbers, shipped=numbers))
    assert [column(source, name)["kind"] for name in ("salary", "shipped")] == ["number", "date"]


def test_a_slip_or_padded_decimals_make_no_codes(read):
    table = TABLE.assign(slip=["05", *[*range(1, 8)] * 17], padded=["007", "02.5", "010"] * 40)
    assert {column(read(table), name)["kind"] for name in ("slip", "padded")} == {"number"}


@pytest.mark.parametrize("row", [1, 110])
def test_stray_cells_under_blank_names_are_no_column(read, row):
    table = TABLE[["width", "fruit"]]
    stray = table.assign(a=None, b=None, c=None)
    stray.loc[row, ["a", "b", "c"]] = ["see", "the", "note"]
    stray.columns = ["width", "fruit", "", "", ""]
    for content in (stray, workbook(data=stray), stray.iloc[:, [0, 2, 1, 3, 4]]):
        assert read(content).digest == read(table).digest


def test_a_full_column_needs_no_name(read):
    source = read(TABLE[["width", "fruit", "sugar"]].set_axis(["", "fruit", ""], axis=1))
    assert "numbers: unnamed 1, unnamed 3" in source.notes
    source = read(TABLE.set_axis(["", "", "", "", "", "fruit"], axis=1))
    assert sum(map(len, source.rows.values())) == len(TABLE)


def edited(content, change):
    change(book := openpyxl.load_workbook(io.BytesIO(content)))
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def test_a_cover_sheet_or_a_hidden_one_is_not_the_table(read, tmp_path):
    cover = pd.DataFrame({"Sheet": ["Data", "Source"], "Holds": ["Fruit", "Width"]})
    content = workbook(old=pd.concat([TABLE, TABLE]), cover=cover, data=TABLE)

    def hide(book):
        book.active, book["old"].sheet_state = 1, "hidden"

    assert read(edited(content, hide)).digest == read(TEXT).digest
    (file := tmp_path / "t.xlsx").write_bytes(edited(content, hide))
    source = source_of("series", file, time="picked", target="width", horizon=2)
    assert "sheet data" in str(source.notes)


@pytest.mark.parametrize("saved", [b"<v/>", b"<v>0</v>"])
def test_a_formula_without_its_value_is_named(read, saved):
    def add_formulas(book):
        book["data"]["H3"] = "double"
        for row in range(4, 124):
            book["data"][f"H{row}"] = f"=2*D{row}"

    def with_values(value):
        written = zipfile.ZipFile(io.BytesIO(edited(workbook(data=TABLE), add_formulas)))
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as book:
            for name in written.namelist():
                book.writestr(name, re.sub(rb"<v ?/>|<v></v>", value, written.read(name)))
        return stream.getvalue()

    with pytest.raises(DataError, match=r"row 4, column double: this formula .* data\.drop"):
        read(with_values(saved))
    assert read(with_values(saved), drop="double").digest == read(TEXT).digest
    assert "double (never varies)" in str(read(with_values(b"<v>3</v>")).notes)


def test_a_column_that_only_later_files_have_is_read(tmp_path):
    TABLE[:40].drop(columns="width").to_csv(tmp_path / "1.csv", index=False)
    TABLE[40:].to_csv(tmp_path / "2.csv", index=False)
    width = column(
        source_of("csv", tmp_path, target="fruit", val_fraction=0, test_fraction=0), "width"
    )
    assert (width["has_gaps"], width["mean"]) == (True, pytest.approx(TABLE["width"][40:].mean()))


def test_a_stored_run_reads_its_table_as_it_did(tmp_path):
    table = pd.DataFrame({"x": draws().normal(20, 2, 300), "visits": draws().poisson(4, 300)})
    table.loc[:9, "x"] = -999
    table["town"] = list(map("".join, draws().choice([*"abcdef"], (300, 3))))
    table.assign(left_out=draws().random(300)).to_csv(file := tmp_path / "t.csv", index=False)
    data = from_yaml((ROOT / "conf/data/csv.yaml").read_text())
    data |= {"path": str(file), "target": "visits"}
    kinds = {"town": "category", "x": "number", "visits": "number"}
    schema = [{"name": name, "kind": kind} for name, kind in kinds.items()]
    stored = {
        "format": 2,
        "encoding": {"kind": "table", "schema": schema, "columns": schema[:2]},
        "spec": {"target": "class"},
        "settings": {"rules": 2, "data": data},
    }
    pins = migrate._signature(stored, "a run")["settings"]["data_pins"]
    source = open_source(Target(**data), Context(pinned=pins, embeds_columns=True))
    found = [(one["name"], one["kind"], one["has_gaps"]) for one in source.encoding["columns"]]
    assert found == [("town", "category", False), ("x", "number", False)]
    assert (source.spec.target, source.pins) == ("class", pins)


def test_each_table_of_an_earlier_releases_sweep_is_read_as_its_own_trials_read_it():
    data = from_yaml((ROOT / "conf/data/csv.yaml").read_text()) | {"target": "y"}
    signatures = [
        {
            "encoding": {
                "schema": (schema := [{"name": name, "kind": "number"}]),
                "columns": schema,
            },
            "spec": {"target": "value"},
            "settings": {"data_digest": f"with {name}", "data": data},
        }
        for name in "aab"
    ]
    base = {group: {} for group in migrate._GROWN} | {"data": data, "pinned": {"rules": 2}}
    digests = {json.dumps([data | {"path": name}]): f"with {name}" for name in "ab"}
    stored = {"format": 1, "bases": [base], "data_digests": digests}
    pins = migrate.plan(stored, lambda: map(json.dumps, signatures))["data_pins"]
    assert [list(each["columns"]) for each in pins.values()] == [["a"], ["b"]]
