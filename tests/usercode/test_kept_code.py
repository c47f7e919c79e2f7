"""What a run keeps of the user's code: source, small files, and never a secret."""

import json
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from runner.config.compose import Composer
from runner.config.config import Config, single_run
from runner.config.given import only_given
from runner.config.settings import Target
from runner.config.stored import foreign_code
from runner.config.targets import instantiate
from runner.errors import ConfigError
from runner.usercode import user_code, user_files
from runner.utils.redaction import redact_values

READER = """
import os
from pathlib import Path

LABELS = (Path(__file__).parent / "assets" / "labels.json").read_text()
OTHERS = [".env", "server.pem", "api_key.txt", "db.yaml", "big.bin", "../outside.txt"]

def read(extra):
    open("log.txt", "w").close()
    return LABELS, open("vocab.txt").read(), open(extra).read(), os.path.exists("big.bin")
"""


def test_small_files_are_kept_and_found_from_another_folder(tmp_path):
    here, elsewhere, kept = (tmp_path / name for name in ("here", "elsewhere", "kept"))
    files = {
        "reader.py": READER,
        "assets/labels.json": '{"password": 123456, "oov_token": "<unknown>"}',
        "vocab.txt": "a b",
        "given.txt": "c",
        "db.yaml": "password: hunter22",
        "big.bin": "0" * (user_files.LARGEST_FILE + 1),
    } | dict.fromkeys([".env", "server.pem", "api_key.txt", "log.txt", "../outside.txt"], "x")
    for name, text in files.items():
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_text(text)
    node = {"_target_": "reader.read", "extra": "given.txt"}
    with chdir(here), user_code.importable():
        user_code.snapshot({"model": node}, kept)
    names = [str(file.relative_to(kept)) for file in user_files.kept_in(kept)]
    assert names == ["assets/labels.json", "given.txt", "vocab.txt"]

    def read(key, folder):
        with chdir(folder), user_code.importable(kept):
            found = instantiate(key, Target(**node))
            assert Path.cwd() == folder
            return found[1:]

    elsewhere.mkdir()
    (here / "vocab.txt").write_text("edited")
    assert read("model", elsewhere) == read("data", elsewhere) == ("a b", "c", False)
    assert read("model", here) == ("a b", "c", True)
    assert read("data", here) == ("edited", "c", True)
    with chdir(here):
        assert user_code.edited_since({"model": node}, kept) == ["vocab.txt"]


def test_a_changed_installed_module_is_noticed(tmp_path, monkeypatch):
    (file := tmp_path / "installed.py").write_text("a = 1")
    monkeypatch.setitem(sys.modules, "installed", module := type(sys)("installed"))
    module.__file__ = str(file)
    before = user_code.installed_digests({"_target_": "installed.net"})
    file.write_text("a = 2")
    assert before != user_code.installed_digests({"_target_": "installed.net"})


def stored(*words):
    return Config(redact_values(single_run(Composer(), words).tree))


@pytest.mark.parametrize(
    "word", ["oov_token=UNK", "end_token=END", "my_token='<s>'", "gaps=['***']", "fill='***'"]
)
def test_a_vocabularys_tokens_and_plain_stars_are_no_secrets(word):
    config = stored(f"+model.{word}")
    config.require_secrets()
    assert config.tree == single_run(Composer(), [f"+model.{word}"]).tree


@pytest.mark.parametrize(
    "word", ["hf_token=abc", "api_keys=[a,b]", "hubs=[{password:abc}]", "urls=['ftp://a:b@c']"]
)
def test_a_masked_value_is_never_trained_on(word):
    with pytest.raises(ConfigError, match="holds a secret"):
        stored(f"+model.{word}").require_secrets()


@pytest.mark.parametrize(
    "node",
    [
        {"_target_": "runner.tasks.auto.auto", "loss": "mine.loss"},
        {"_target_": "runner.tasks.auto.auto", "loss": {"price": "mine.loss"}},
        {"_target_": "runner.tasks.auto.auto", "loss": {"_target_": "mine.loss"}},
        {"fixed": [{"task.loss.price": "mine.loss"}], "axes": []},
        {"fixed": [], "axes": [{"key": "task.loss", "dimension": ["mse", "mine.loss"]}]},
    ],
)
def test_a_loss_function_counts_as_code(node):
    assert foreign_code([node])
    assert not foreign_code(
        [json.loads(json.dumps(node).replace("mine.loss", "keras.losses.Huber"))]
    )


def test_parameters_and_presets_go_by_what_was_used():
    used = {"optimizer": "compiled", "optimizer._target_": "SGD", "model.depth": 2}
    config = single_run(Composer(), ["optimizer.lr=0.5"]).with_values({"pinned.used": used})
    shown = {key: value for key, value in config.parameters().items() if "optimizer" in key}
    assert shown == {"optimizer": "compiled", "optimizer._target_": "SGD", "optimizer.lr": 0.5}
    assert config.parameters()["model.depth"] == 2
    preset = only_given(config.tree)
    assert preset["optimizer"] == {"lr": 0.5}
    assert "optimizer" not in preset["choices"]
