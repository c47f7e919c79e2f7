"""data=csv: how a table is read, what its columns are taken for, and how it is split."""

import codecs
import gzip
import io
import re

import numpy as np
import pandas as pd
import pytest

from runner.errors import ConfigError, DataError
from runner.serving.inputs import Request
from runner.serving.predicting import encoder_of
from runner.serving.signature import Signature
from runner.workloads.tables.files import read_table
from runner.workloads.tables.table import ReadOptions
from tests.samples import BRIEFLY, FRUITS, fruit, source_of, whole

TABLE = fruit()
TEXT = TABLE.to_csv(index=False)
HEADER, BODY = TEXT.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(content, **settings):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        (file := tmp_path / "t.csv").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return source_of("csv", file, **{"target": "fruit"} | settings)

    return read


def with_cell(column, row, value):
    table = TABLE.astype(object)
    table.loc[row, column] = value
    return table


def with_dates(form):
    return TABLE.assign(picked=pd.to_datetime(TABLE["picked"]).dt.strftime(form))


SAVED = {
    "bom": codecs.BOM_UTF8 + TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n"),
    "windows-1252": TEXT.encode("cp1252"),
    "utf-16": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "excel's hint": "sep=|\n" + TEXT.replace(",", "|"),
    "a title": f"Harvest report,,,,,,\nAll farms, 2024\n\n{TEXT}",
    "blank rows": TEXT.replace("\n", "\n,,,,,,\n\n", 5),
    "stray spaces": TEXT.replace(",", " , "),
    "spaces around quotes": re.sub(r"(L\d+),", r' "\1" ,', TEXT),
    "german tsv": TABLE.assign(
        grams=TABLE["grams"].map("{:,.0f}".format).str.replace(",", ".")
    ).to_csv(index=False, sep="\t", decimal=","),
    "capitals in the header": f"{HEADER.upper()}\n{BODY}",
    "another order": TABLE.iloc[:, ::-1],
    "other gaps": TABLE.to_csv(index=False, na_rep="N/A"),
    "thousands": TABLE.assign(grams=TABLE["grams"].map("{:,}".format)),
    "day first": with_dates("%d/%m/%Y"),
    "month first": with_dates("%m/%d/%Y"),
    "accents apart": TEXT.replace("ê", "e\N{COMBINING CIRCUMFLEX ACCENT}", 9),
    "one typed in capitals": TEXT.replace("pear", "Pear", 1),
    "gzip": gzip.compress(TEXT.encode()),
    "parquet": TABLE.to_parquet(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_as_people_save_it_equals_the_clean_one(read, how):
    assert read(SAVED[how]).digest == read(TEXT).digest


def inputs_to_predict(source, file, content):
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    shapes = {"inputs": {"shape": source.spec.input_shape}, "outputs": {}, "classes": []}
    signature = Signature(**shapes, encoding=source.encoding)
    return next(encoder_of(signature).batches(file, Request(print))).values


@pytest.mark.parametrize("how", SAVED)
def test_to_predict_from_it_equals_the_clean_one_too(read, tmp_path, how):
    saved = SAVED[how].to_csv(index=False) if isinstance(SAVED[how], pd.DataFrame) else SAVED[how]
    found, clean = (inputs_to_predict(read(TEXT), tmp_path / "new", each) for each in (saved, TEXT))
    np.testing.assert_array_equal(found, clean)


def test_what_a_new_file_leaves_in_doubt_is_read_as_in_training(read, tmp_path):
    rows = "a;day;grade;zip;fruit\n1,000;25/01/2024;+;02134;да\n3,000;03/04/2024;-;Average;нет\n"
    whole = {"val_fraction": 0, "test_fraction": 0, "categories": ["zip", "grade"]}
    source = read(rows.encode("cp1251"), encoding="cp1251", decimal="comma", **whole)
    header = "a;day;grade;zip;где\n"
    new = [
        (f"{header}3,000;03/04/2024;-;2134;\n").encode("cp1251"),
        f"{header}1.0;01/25/2024;+;2134;\n",
    ]
    found = [inputs_to_predict(source, tmp_path / "new", each)[0].tolist() for each in new]
    assert found == [[1, 1, 0, 1, 1, 0], [-1, -1, 1, 0, 1, 0]]


def test_a_split_that_is_wanted_gets_a_whole_group_or_is_refused(read):
    table = TABLE.assign(year=np.repeat([2007, 2008, 2009], 40))
    assert [read(table, time="year").size(split) for split in ("train", "val", "test")] == [40] * 3
    with pytest.raises(ConfigError, match="only 2 groups"):
        read(table, group="farm")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_cell("width", 4, "7..1"), "line 6, column width: 7..1 is not a number"),
        (with_cell("picked", 0, "soon"), "line 2, column picked: soon is not a date"),
        (with_cell("width", 8, "5,5"), "line 10, column width: 5,5 is not a number"),
        ("a;fruit\n1,234;x\n2,345;y\n", "line 2, column a: 1,234 could be 1234 or 1.234"),
        ("a,fruit\n01/02/2024,x\n03/04/2024,y\n", "line 2, column a: .* data.day_first"),
        (TEXT + "Total,,,840,,,\n", "line 122, column lot: Total looks like a row of totals"),
        (TEXT.replace("Nord", "Nord, Ost", 1), r"line \d: there are 8 cells"),
        (TEXT.replace("L14,", '"L14,'), "line 4: a quoted cell is not closed"),
        (TEXT.replace("sugar", "width"), "two columns named width"),
        (TEXT.replace("Süd", "Южная").encode("cp1251", "ignore"), r"line \d, .* data.encoding"),
        (TABLE.assign(fruit=None), "No row has a value for fruit"),
        (HEADER, "no rows below it"),
        (b"PK\x03\x04", "is damaged"),
    ],
    ids=lambda each: each[-30:] if isinstance(each, str) else "",
)
def test_what_is_ambiguous_is_refused_with_its_place(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def test_settings_settle_what_a_file_cannot(read):
    def mean(content, **settings):
        source = read(content, val_fraction=0, test_fraction=0, **settings)
        return source.encoding["columns"][0]["mean"]

    numbers = "a;fruit\n1,000;x\n3,000;y\n"
    assert (mean(numbers, decimal="point"), mean(numbers, decimal="comma")) == (2000, 2)
    dates = "a,fruit\n01/02/1970,x\n03/02/1970,y\n"
    assert (mean(dates, day_first=True), mean(dates, day_first=False)) == (32, 30.5)
    assert mean("a,fruit\n1.5-,x\n(2.5),x\n$10,y\n") == 2
    assert mean("a,fruit\n1,x\n-999,x\n3,y\n", missing=[-999]) == 2
    assert (
        read("a,fruit\n1,да\n2,нет\n".encode("cp1251"), encoding="cp1251").spec.classes[0] == "да"
    )


def test_it_says_what_each_column_was_taken_for(read):
    remarks = [f"it was a bit like number {each}" for each in range(len(TABLE))]
    table = TABLE.assign(remark=remarks, row=range(len(TABLE)), year=2024, shelf=[1, 2] * 60)
    table.loc[:1, "fruit"] = None
    source = read(table, drop="Grams", categories="shelf")
    assert source.notes[:6] == [
        f"target: fruit, one of 3 classes ({', '.join(FRUITS)})",
        "numbers: sugar, width",
        "dates: picked",
        "categories: farm (2), shelf (2)",
        "with missing values: sugar",
        "left out: lot (an id), remark (free text), row (an id), year (never varies)",
    ]
    assert "rows with no fruit are left out: 2" in source.warnings[0]
    assert source.warnings[3] == (
        "this model leaves out the text in remark. To learn from that, use experiment=table."
    )
    mixed = read(TABLE.assign(age=[3, 4, "unknown"] * 40))
    assert "line 4, column age: unknown is not a number" in mixed.warnings[0]
    with pytest.raises(ConfigError, match="Did you mean fruit"):
        read(TEXT, target="friut")


def test_the_target_decides_the_task_unless_that_is_chosen(read):
    table = TABLE.assign(stars=[1, 2, 3, 4] * 30, ripe=[0, 1] * 60, bruised=[0, 0, 1] * 40)
    targets = ["fruit", "grams", "stars", ["ripe", "bruised"], ["grams", "width"]]
    kinds = [read(table, target=each).spec.target for each in targets]
    assert kinds == ["class", "value", "class", "labels", "value"]
    assert read(table, target="stars", wanted="value").spec.target == "value"
    with pytest.raises(ConfigError, match="needs numbers as targets"):
        read(table, wanted="value")


def test_nothing_is_learned_from_rows_that_are_held_out(read):
    source = read(TEXT)
    held_out = np.concatenate([source.rows["val"], source.rows["test"]])
    table = TABLE.copy()
    table.loc[held_out, ["farm", "width", "grams"]] = ["West", 1e6, np.nan]
    changed = read(table)
    assert changed.encoding == source.encoding
    assert np.array_equal(whole(changed, "train")["inputs"], whole(source, "train")["inputs"])
    weighed = read(TEXT, target="grams")
    assert weighed.spec.target_mean == pytest.approx([TABLE["grams"][weighed.rows["train"]].mean()])


def test_splits_by_class_group_and_time(read):
    rows = read(TEXT).rows
    assert list(TABLE["fruit"][rows["test"]].value_counts()) == [6, 6, 6]
    assert set(read(TEXT, split_seed=1).rows["test"]) != set(rows["test"])

    table = TABLE.assign(tree=np.arange(120) // 6)
    trees = [set(table["tree"][each]) for each in read(table, group="tree").rows.values()]
    assert list(map(len, trees)) == [14, 3, 3]

    source = read(with_dates("%d.%m.%Y"), time="picked")
    train, val, test = (TABLE["picked"][each] for each in source.rows.values())
    assert train.max() < val.min() < val.max() < test.min()
    assert "picked" not in str(source.encoding)
    with pytest.raises(ConfigError, match=r"data\.group and data\.time"):
        read(table, group="tree", time="picked")


def test_folds_validate_each_row_once_and_leave_the_test_rows_alone(read):
    folds = [read(TEXT, folds=3, fold=fold).rows for fold in range(3)]
    test = read(TEXT).rows["test"]
    assert all(np.array_equal(each["test"], test) for each in folds)
    assert sorted(np.concatenate([test, *(each["val"] for each in folds)])) == list(range(120))
    with pytest.raises(ConfigError, match=r"needs data\.folds=4"):
        read(TEXT, folds=3, fold=3)


def test_a_split_may_have_files_of_its_own(read, tmp_path):
    for name, rows in {"val": 9, "test-1": 4, "test-2": 2}.items():
        fruit(rows, seed=1).iloc[:, ::-1].to_csv(tmp_path / f"{name}.csv", index=False, sep=";")
    source = read(TEXT, val_path=str(tmp_path / "val.csv"), test_path=str(tmp_path / "test-*"))
    assert [len(each) for each in source.rows.values()] == [120, 9, 6]
    assert list(whole(source, "test")["targets"]) == [0, 1, 2, 0, 0, 1]


@pytest.mark.slow
def test_regression_from_an_odd_path_reports_in_the_targets_units(project):
    file = project.write("my données/a=b, c.csv", TEXT)
    words = ("data=csv", "data.path=~/my données/a=b, c.csv", "data.target=Grams", *BRIEFLY)
    home = {"env": {"HOME": str(project.path)}}
    run = project.train(*words, "model.widths=[]", "task.metrics=mape", "train.stop_at=20", **home)
    assert re.search(
        "numbers: sugar, width.*lot looks like an id", (run.path / "run.log").read_text(), re.S
    )

    file.write_text(TEXT.replace("Nord", "Süd", 1))
    assert "data has changed" in project("resume", run.id, code=2).err
    file.write_bytes(SAVED["utf-16"])
    project("resume", run.id)
    metrics = run.result["metrics"]
    predicted = pd.read_csv(io.StringIO(project("predict", run.id, file).out))
    test = source_of("csv", file, target="grams").rows["test"]
    errors = (predicted["prediction"] - TABLE["grams"])[test].abs()
    assert metrics["test/mae"] == pytest.approx(errors.mean(), rel=1e-3)
    assert metrics["test/mape"] == pytest.approx(100 * (errors / TABLE["grams"]).mean(), rel=1e-3)
    assert metrics["test/mae"] < TABLE["grams"].std() / 3


def test_commas_in_a_cell_of_many_lines_do_not_outvote_the_headers_separator(tmp_path):
    (file := tmp_path / "t.csv").write_text('id;note\n1;"a,b\nc,d\ne,f"\n')
    table = read_table(file, ReadOptions(), ["id"])
    assert table.columns["note"].array.to_pylist() == ["a,b\nc,d\ne,f"]
