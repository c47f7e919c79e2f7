"""Names from the user's data are never run by a spreadsheet or obeyed by a terminal."""

import csv
import io
import subprocess

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image
from rich.table import Table
from rich.text import Text

from runner.cli.commands import predict
from runner.config.compose import Composer
from runner.config.config import Config, single_run
from runner.config.overrides import parse_overrides
from runner.config.tree import from_yaml, to_yaml
from runner.errors import ConfigError, DataError
from runner.utils import plots, terminal
from runner.utils.spreadsheets import to_csv

FORMULAS = ["=1+2", "@SUM(A1)", "-2+cmd|x", "+A1*2", "\t=1", " =1", "-x!A1"]
PLAIN = ["-ve", "@bob", "-1.5", "+3", "-1e-05", "-5%", "-", "a=b", 'a\r=1"\r\n', "@mary-ann"]
ESCAPES = "a\x1b]0;title\x07\x9b2J"


def test_only_formulas_are_guarded():
    frame = pd.DataFrame({"=name": FORMULAS + PLAIN, "number": -1.5})

    def cells(verbatim):
        text = to_csv(frame, header=True, verbatim=verbatim)
        assert text.endswith("-1.5\n")
        return [row[0] for row in csv.reader(io.StringIO(text, newline=""))]

    assert cells(False) == [f"'{cell}" for cell in ("=name", *FORMULAS)] + PLAIN
    assert cells(True) == ["=name", *FORMULAS, *PLAIN]


def test_escape_sequences_are_spelt_out(capsys):
    table = Table(ESCAPES)
    table.add_row(Text(ESCAPES))
    terminal.warn(ESCAPES)
    terminal.show(table)
    terminal.print_result(ESCAPES)
    shown = "".join(capsys.readouterr())
    assert not set(shown) & set("\x1b\x07\x9b")
    assert shown.count(r"a\x1b]0;title") == 4


@pytest.mark.parametrize("is_terminal", [False, True])
def test_predictions_are_spelt_out_only_on_a_terminal(is_terminal):
    class Output(io.BytesIO):
        def isatty(self):
            return is_terminal

    predict._write([ESCAPES], output := Output())
    assert (output.getvalue().decode() == ESCAPES) != is_terminal


def test_predictions_are_printed_before_the_input_ends(capsys):
    def chunks():
        yield "x" * (1 << 20)
        raise DataError("a bad cell")

    with pytest.raises(DataError):
        predict._write(predict._with_start_held_back(chunks()), output := io.BytesIO())
    assert len(output.getvalue()) == 1 << 20
    assert "incomplete" in capsys.readouterr().err


def test_letters_that_the_font_lacks_are_named(capsys):
    for title, is_missing in {"pêche": False, "猫": True}.items():
        figure = Figure((1, 1))
        figure.suptitle(title)
        plots.render_figure(figure, "png")
        assert (f"lacks {title}" in capsys.readouterr().err) == is_missing


@pytest.mark.slow
def test_a_run_on_float_scans_with_odd_names(project):
    (folder := project.path / "my scans").mkdir()
    labels = {f"{number}.tif": ["=1+2", "猫\x1b]0;x\x07"][number % 2] for number in range(24)}
    for number, name in enumerate(labels):
        pixels = np.full((6, 6), 5, np.float32)
        pixels[number % 2] = 255
        Image.fromarray(pixels).save(folder / name)
    pd.Series(labels, name="label").to_csv(folder / "labels.csv", index_label="file")
    done = project(
        *("data=image_folder", "data.path=my scans", "data.labels=labels.csv", "id=a (b)"),
        "tracking.tags.[x]=${y}",
        *("train.batch_size=8", "train.steps=40", "optimizer.lr=0.03", "tracking.mode=offline"),
    )
    assert "\x1b" not in done.err
    for part in ("pixel range: 0 to 255", "lacks 猫", "show 'a (b)'"):
        assert part in done.err
    for flags, first in {(): "'=1+2", ("--verbatim",): "=1+2"}.items():
        rows = csv.DictReader(io.StringIO(project("predict", "last", folder, *flags).out))
        assert [row["prediction"] for row in rows] == [first, labels["1.tif"]] * 12


def test_tags_and_columns_can_have_any_name():
    tags = ("[x]=[y]", "${y} z=${y} ${", "seed=s${seed}")
    words = ["data=csv", "data.path=t.csv", "data.target=${y}", "data.drop=[${a},b]", "seed=3"]
    new = single_run(Composer(), [*words, *(f"tracking.tags.{tag}" for tag in tags)])
    for config in (new, Config(from_yaml(to_yaml(new.tree)))):
        assert config.settings.tracking.tags == {"[x]": "[y]", "${y} z": "${y} ${", "seed": "s3"}
        assert config.value("data.target") == config.value("data")["target"] == "${y}"
        assert config.settings.data.arguments["drop"] == ["${a}", "b"]


@pytest.mark.parametrize("text", ["a=b", "it's $HOME (`x`)"])
def test_a_suggested_override_survives_the_shell(text):
    with pytest.raises(ConfigError) as caught:
        parse_overrides([f"model.activation={text}"])
    suggested = str(caught.value).partition("the shell: ")[2]
    word = subprocess.check_output(["sh", "-c", f"printf %s {suggested}"], text=True)
    assert parse_overrides([word])[0].value == text
