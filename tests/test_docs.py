"""The manual's commands and links."""

import importlib
import re
import shlex
import shutil
from argparse import ArgumentParser
from itertools import chain

import pytest

from runner.cli import find_commands
from runner.config.compose import Composer
from runner.config.config import Config
from runner.config.dimensions import Swept
from runner.config.overrides import parse_overrides
from runner.config.script import take_script
from tests.harness import ROOT

README = ROOT / "README.md"
MANUAL = [
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("runner/workloads/*/README.md")),
    ROOT / "benchmarks/README.md",
    ROOT / "CHANGELOG.md",
]
EXAMPLES = sorted(ROOT.glob("examples/*/README.md"))


def name_of(page):
    return str(page.relative_to(ROOT))


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links_in(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        yield (page.parent / target).resolve() if target else page, anchor


def anchors_in(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]


def commands_in(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for line in re.sub(r" \[(--\w+ )?[A-Z]+\]|\\\n", "", block).splitlines():
            if line.startswith("trialrun"):
                yield shlex.split(line, comments=True)[1:]


@pytest.fixture(scope="module")
def plain():
    return Composer(ROOT / "examples/pumps/conf")


@pytest.mark.slow
@pytest.mark.parametrize("page", [README, *MANUAL], ids=name_of)
def test_each_command_is_understood(page, plain, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/scripts", tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "digits.py", tmp_path / "train.py")
    monkeypatch.chdir(tmp_path)
    for words in commands_in(page):
        if words and words[0] in find_commands():
            importlib.import_module(find_commands()[words[0]]).add_arguments(
                parser := ArgumentParser()
            )
            parser.parse_intermixed_args(words[1:])
        else:
            script, words = take_script(words)
            composer = Composer(ROOT / "examples/pumps/conf", script) if script else plain
            overrides = parse_overrides(
                [each for each in words if each != "-m"], sweeping="-m" in words
            )
            fixed = [each for each in overrides if not isinstance(each.value, Swept)]
            Config.new(composer.compose(fixed))


@pytest.mark.parametrize("page", [README, *MANUAL, *EXAMPLES], ids=name_of)
def test_each_link_leads_to_one_place(page):
    for file, anchor in links_in(page):
        assert file.exists()
        if anchor:
            assert anchors_in(file).count(anchor) == 1, f"{name_of(file)}#{anchor}"


def test_the_readme_links_to_every_page():
    assert set(MANUAL) <= {file for file, _ in links_in(README)}


def test_the_architecture_names_every_package_and_no_path_that_is_gone():
    paths = set(re.findall(r"`(\w+/[\w/.]*)`", prose_of(ROOT / "docs/architecture.md")))
    packages = ROOT.glob("runner/*/__init__.py"), ROOT.glob("runner/workloads/*/__init__.py")
    for file in chain(*packages):
        assert f"{file.parent.relative_to(ROOT / 'runner')}/" in paths
    for path in paths - {"inputs/title"}:
        assert (ROOT / path).exists() or (ROOT / "runner" / path).exists(), path


@pytest.mark.slow
def test_the_readmes_commands_run_in_order(project):
    rows = "".join(f"{number},{'ab'[number > 50]}\n" for number in list(range(0, 100, 2)) * 3)
    project.write("table.csv", f"size,kind\n{rows}")
    project.write("new_rows.csv", "size\n3\n")
    project.write("train.py", (ROOT / "examples/scripts/digits.py").read_text())
    shorter = ["train.steps=2", "tracking.mode=offline", "diagnostics.pictures=false"]
    printed = []
    for words in commands_in(README):
        if words[0] == "postmortem":  # Nothing here has diverged.
            project(*words, code=2)
            continue
        fewer = [
            word.replace("budget=10", "budget=2").replace("seed=0,1,2", "seed=0") for word in words
        ]
        done = project(*fewer, *shorter * (words[0] not in find_commands()))
        printed.append(done.out)
    assert any(each.startswith("prediction,prob_a,prob_b\n") for each in printed)
