"""What data=csv guesses about a file and its columns, and how each guess is overruled."""

import bz2
import io
import lzma
import os
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest

from runner.config.targets import locate
from runner.errors import ConfigError, DataError
from runner.run import early_data
from runner.workloads.tables import delimited
from runner.workloads.tables import parsed as table_cache
from tests.harness import ROOT
from tests.samples import fruit, source_of, whole
from tests.workloads.test_table_reading import inputs_to_predict

TABLE = fruit(60).drop(columns="lot")
TEXT = TABLE.to_csv(index=False)
HEADER, BODY = TEXT.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", **settings):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return source_of("csv", tmp_path / name, **{"target": "fruit"} | settings)

    return read


def column(source, name):
    return next(found for found in source.encoding["columns"] if found["name"] == name)


def warned(source):
    return " ".join(source.warnings)


def workbook(**sheets):
    with pd.ExcelWriter(content := io.BytesIO(), engine="openpyxl") as writer:
        for name, sheet in sheets.items():
            sheet.to_excel(writer, sheet_name=name, index=False, startrow=2, startcol=1)
    return content.getvalue()


NOTES = pd.DataFrame({"about": ["Picked by hand", "Weighed wet"]})
SAVED = {
    "joined files": f"{HEADER}\n" + BODY.replace("\n", f"\n\ufeff{HEADER}\n", 2),
    "R's row names": TABLE.set_axis(range(1, 61)).to_csv(index_label=False, sep="\t"),
    "an index saved twice": TABLE.assign(**{"Unnamed: 0": np.arange(60) * 977}).to_csv(),
    "a sample's index": TABLE.set_axis(np.arange(60) * 2 % 119).to_csv(index_label="entry"),
    "spaces": TABLE.to_csv(index=False, sep=" ", na_rep="NA").replace(" ", "  "),
    "quotes": TABLE.to_csv(index=False, quoting=1),
    "json lines": TABLE.to_json(orient="records", lines=True),
    "json": TABLE.to_json(orient="records", indent=1),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "utf-16 without a mark": TEXT.encode("utf-16-be"),
    "padding and colours": TEXT.replace("pear", "\x1b[31mpear\x1b[0m\0\0\0\0").encode("cp1252"),
    "a workbook": workbook(notes=NOTES, data=TABLE.astype({"picked": "datetime64[s]"})),
    "a named index": TABLE.set_index("picked").to_parquet(),
    "lists": TABLE.assign(tags=[["a"]] * 60, box=[{"w": 1}] * 60).to_parquet(),
    **{
        money: TABLE.assign(grams=TABLE["grams"].map(money.format)).to_csv(index=False)
        for money in ("₹{:,}", "R$ {}", "{} zł", "CHF {}", "{}€")
    },
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_in_another_form_equals_the_clean_one(read, tmp_path, how):
    clean = read(TEXT)
    assert read(SAVED[how]).digest == clean.digest
    found, wanted = (inputs_to_predict(clean, tmp_path / "new", t) for t in (SAVED[how], TEXT))
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("suffix", ["zip", "xz", "tar.gz"])
def test_it_reads_what_pandas_compresses(read, tmp_path, suffix):
    TABLE.to_csv(file := tmp_path / f"packed.csv.{suffix}", index=False)
    assert source_of("csv", file, target="fruit").digest == read(TEXT).digest


def test_it_reads_a_pipe(read, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[TEXT.encode()], daemon=True).start()
    assert source_of("csv", pipe, target="fruit").digest == read(TEXT).digest


@pytest.mark.parametrize("word", ["é", "£5", "20°C", "Größe", "“niño”", "ÿ", "Ærø"])
def test_a_short_western_file_keeps_its_letters(read, word):
    text = f"a,fruit\n1,{word}\n2,x\n"
    for encoding in ("cp1252", "utf-8", "utf-16-le"):
        assert set(read(text.encode(encoding)).spec.classes) == {word, "x"}


def test_lines_are_counted_across_blocks_and_cells_with_line_breaks(read, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK", 300)
    broken = TEXT.replace("Nord", '"Nord\n"')
    assert read(broken).digest == read(TEXT).digest
    with pytest.raises(DataError, match=f"line {broken.count(chr(10)) + 2}, column width"):
        read(f"{broken}\nNord,2024-01-01,wide,1,1,pear\n")


def test_what_is_not_read_is_named(read):
    with pytest.raises(DataError, match="an ARFF file"):
        read("% Fruit\n@relation fruit\n@attribute width numeric\n@data\n1\n")
    assert "box (lists or structs), tags (lists or structs)" in str(read(SAVED["lists"]).notes)
    with pytest.raises(DataError, match=r"column tags, .* holds lists"):
        read(SAVED["lists"], target="tags")


def test_among_sheets_with_the_same_columns_one_or_all_are_chosen(read):
    book, clean = workbook(notes=NOTES, early=TABLE[:20], late=TABLE[20:]), read(TEXT).digest
    with pytest.raises(DataError, match=r"early, late\. .*data\.sheet=early.*data\.sheet=all"):
        read(book)
    assert read(book, sheet="all").digest == clean
    assert "read with: sheet early, header on line 3" in read(book, sheet="early").notes
    assert read(book, sheet="late").digest == read(book, sheet=3).digest == read(TABLE[20:]).digest
    with pytest.raises(ConfigError, match="Did you mean late"):
        read(book, sheet="lat")


def test_a_merged_cell_counts_in_each_of_its_rows(read):
    table = TABLE.sort_values(["farm", "fruit"])
    merged = table.set_index(["farm", "fruit", "picked"])
    merged.to_excel(book := io.BytesIO(), engine="openpyxl", startrow=2, startcol=1)
    assert read(book.getvalue()).digest == read(table).digest


def test_an_empty_column_is_called_so(read):
    assert "left out: total (empty)" in read(TABLE.assign(total=None)).notes


def test_a_workbooks_numbers_have_no_decimal_mark(read):
    table = pd.DataFrame({"a": [1.125, "N/A", "2,5", 2.375], "fruit": list("xyxy")})
    source = read(workbook(data=table), decimal="comma", val_fraction=0, test_fraction=0)
    assert column(source, "a")["mean"] == 2


def test_partitions_are_columns(tmp_path):
    TABLE.to_parquet(tmp_path / "t", partition_cols=["farm"])
    source = source_of("csv", tmp_path / "t", target="fruit")
    assert column(source, "farm")["categories"] == ["Nord", "Süd"]


def test_a_file_without_a_header_loses_no_row(read):
    table = pd.DataFrame({"a": np.arange(60) % 7, "b": TABLE["width"], "c": TABLE["fruit"]})
    text = table.to_csv(index=False, header=False)
    source = read(text, target=2)
    assert (sum(map(len, source.rows.values())), len(source.spec.classes)) == (60, 3)
    assert "has no header" in warned(source)
    assert read(text, names=["a", "b", "fruit"]).digest == source.digest
    assert read(f"x,y,z\n{text}", names=["a", "b", "fruit"]).digest == source.digest
    assert read(f"0,1,2\n{text}", target=2).digest == source.digest
    assert read(f"7,8,9\n{text}", target=9, header=1).digest == source.digest
    with pytest.raises(ConfigError, match=r"has no header.*data\.names"):
        read(text)


def test_years_can_be_the_names_of_columns(read):
    table = pd.DataFrame({"farm": TABLE["farm"], 2019: TABLE["width"], 2020: TABLE["grams"]})
    assert read(table, target=2020).notes[1:3] == ["numbers: 2019", "categories: farm (2)"]


def test_types_come_from_all_the_training_files(tmp_path):
    TABLE[:10].assign(sugar=None).to_csv(tmp_path / "1.csv", index=False)
    TABLE[10:].to_csv(tmp_path / "2.csv", index=False, sep=";", decimal=",")
    source = source_of("csv", tmp_path, target="fruit", val_fraction=0, test_fraction=0)
    assert column(source, "sugar")["mean"] == pytest.approx(TABLE["sugar"][10:].mean())


def test_booleans_in_any_spelling_are_two_classes(read):
    source = read(
        TABLE.assign(
            fruit=["True", "no", "1", "FALSE", "Y", "0", "yes", "N"] * 7 + ["True", "no"] * 2
        )
    )
    assert source.spec.classes == ("no", "True")
    assert list(source.fetch(np.arange(8))["targets"]) == [1, 0] * 4
    assert len(read(TABLE.assign(fruit=list("tfn") * 20)).spec.classes) == 3
    both = TABLE.assign(ripe=["yes", "no"] * 30, soft=[True, True, False] * 20)
    assert read(both, target=["ripe", "soft"]).spec.target == "labels"


def test_codes_keep_their_zeros_and_months_are_dates(read):
    table = TABLE.assign(area=["01", "02", "10"] * 20, month=["1970-01", "1970-02"] * 30)
    source = read(table, val_fraction=0, test_fraction=0)
    assert column(source, "area")["categories"] == ["01", "02", "10"]
    assert column(source, "month")["mean"] == 15.5
    assert read(table, target="area").spec.classes == ("01", "02", "10")
    assert column(read(table, types={"area": "number"}), "area")["kind"] == "number"


def test_compact_dates_can_be_declared(read):
    table = TABLE.assign(picked=TABLE["picked"].str.replace("-", ""))
    assert read(table, types={"picked": "date"}).digest == read(TEXT).digest


def test_a_rare_na_is_a_class_among_codes_or_when_it_is_kept(read):
    assert read(TABLE.assign(fruit=["NA"] * 2 + ["EU", "AS"] * 29)).spec.classes == (
        "AS",
        "EU",
        "NA",
    )
    table = TABLE.assign(fruit=["NA"] * 2 + ["high", "low"] * 29)
    assert "left out: 2." in warned(read(table))
    for settings in ({"keep": "NA"}, {"types": {"fruit": "category"}}, {"categories": "fruit"}):
        assert read(table, **settings).spec.classes == ("NA", "high", "low")


def test_declared_classes_are_taken_as_written(read):
    assert len(read(TABLE.assign(fruit=["AA"] * 40 + ["Aa"] * 17 + ["aa"] * 3)).spec.classes) == 3
    table = TABLE.assign(fruit=["AA"] * 40 + ["bb"] * 17 + ["aa"] * 3)
    assert "data.types={fruit:category} keeps them apart" in warned(read(table))
    assert read(table, types={"fruit": "category"}).spec.classes == ("AA", "aa", "bb")


def test_text_is_kept_in_the_schema_and_is_not_an_input(read):
    source = read(TEXT, types={"farm": "text", "sugar": "ignore"})
    assert {"name": "farm", "kind": "text", "declared": True} in source.encoding["schema"]
    assert "left out: farm (free text)" in source.notes
    assert source.digest == read(TEXT, drop=["farm", "sugar"]).digest


def test_a_column_is_found_whatever_its_name_holds(read):
    source = read(TABLE.rename(columns={"fruit": "[x]", "farm": "a b"}), target=["x"])
    assert source.notes[0].startswith("target: [x], ")
    assert "'data.numbers=Unnamed: 0' keeps it" in warned(read(SAVED["an index saved twice"]))


def test_targets_that_cannot_be_learned_are_reported(read, tmp_path):
    with pytest.raises(DataError, match=r"task=regression.*task=classification"):
        read(TABLE.assign(fruit=np.arange(60) % 26))
    assert not read(TABLE.assign(fruit=np.arange(60) % 26), wanted="value").warnings
    with pytest.raises(DataError, match="nearly one for each row"):
        read(TABLE.assign(fruit=[f"tree {index}" for index in range(60)]))

    def with_test_labels(labels):
        TABLE[:3].assign(fruit=labels).to_csv(file := tmp_path / "test.csv", index=False)
        return read(TEXT, test_path=str(file))

    assert list(whole(with_test_labels(["apple.", "pear.", "Pear"]), "test")["targets"]) == [
        0,
        1,
        1,
    ]
    assert "1 of 3 test rows" in warned(with_test_labels(["apple", "pear", "fig"]))
    with pytest.raises(DataError, match=r"2 of 3 test rows .* data\.test_path"):
        with_test_labels(["apple", "fig", "fig"])


def test_a_large_table_is_expanded_a_batch_at_a_time(read, monkeypatch):
    expanded = read(TEXT)
    monkeypatch.setattr("runner.workloads.tables.source._MOST_VALUES_TO_EXPAND", 0)
    found, wanted = (s.stream(step=0, batch_size=8, seed=0).take(3) for s in (read(TEXT), expanded))
    np.testing.assert_equal(found, wanted)


def test_a_table_is_parsed_again_only_if_its_content_changes(read, monkeypatch, tmp_path):
    parse, parsed = table_cache.parse, []
    monkeypatch.setattr(table_cache, "parse", lambda *given: parsed.append(1) or parse(*given))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first, again, _ = read(TEXT), read(TEXT), read(TEXT, folds=3, fold=1)
    assert (len(parsed), again.digest, again.notes) == (1, first.digest, first.notes)
    assert read(TEXT.replace("Nord", "Süd", 1)).digest != first.digest
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "t.csv"))  # No folder can be made there.
    assert read(TEXT).digest == first.digest


@pytest.mark.slow
def test_a_sweep_of_six_widths_parses_its_table_once(project):
    # A large table says when it is being parsed, whichever process does that.
    note = "x" * (table_cache._SLOW_BYTES // len(TABLE) + 1)
    TABLE.assign(note=note).to_csv(project.path / "big.csv", index=False)
    data = ("data=csv", "data.path=big.csv", "data.target=fruit", "data.types={note:ignore}")
    widths = "model.widths=[2],[3],[4],[5],[6],[7]"
    env = {"XDG_CACHE_HOME": str(project.path / "cache")}
    done = project(
        "-m",
        "id=swept",
        "name=digits",
        *data,
        widths,
        "train.steps=2",
        "train.batch_size=8",
        "tracking.mode=offline",
        env=env,
    )
    logs = [log.read_text() for log in project.swept().path.glob("trials/*/run.log")]
    assert (project.swept().statuses, len(logs)) == (["finished"] * 6, 6)
    assert "".join([done.err, *logs]).count("Reading big.csv") == 1
    assert len(list(project.path.glob("cache/trialrun/tables/[!.]*"))) == 1


def test_a_bad_table_is_reported_without_tensorflow(project):
    project.write("tensorflow/__init__.py", "raise SystemExit('TensorFlow was imported')")
    project.write("t.csv", TEXT.replace("Nord", "Nord, Ost", 1))
    words = [sys.executable, ROOT / "run.py", "data=csv", "data.path=t.csv", "data.target=fruit"]
    env = os.environ | {"PYTHONPATH": str(project.path)}
    done = subprocess.run(
        [*words, "tracking.mode=offline"], cwd=project.path, env=env, capture_output=True, text=True
    )
    assert (done.returncode, "there are 7 cells" in done.stderr) == (3, True)


def test_the_early_check_knows_what_each_task_wants():
    wanted = early_data._WANTED
    assert {task: getattr(locate("task", task), "target", None) for task in wanted} == wanted
