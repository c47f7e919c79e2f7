"""The cache is closed to other users, and its tables are bounded."""

import os
import time

import pytest

from runner.datasets.cache import cached, trim

DAY = 86400


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def entry(key, days_ago=None):
    folder, _ = cached("tables", key, lambda draft: {"n": (draft / "rows").write_bytes(bytes(100))})
    if days_ago:
        os.utime(folder, (time.time() - days_ago * DAY,) * 2)
    return folder


def test_a_cache_that_was_open_to_others_is_closed(tmp_path):
    (tables := tmp_path / "trialrun/tables").mkdir(parents=True)
    tables.chmod(0o755)
    assert entry("a").parent.stat().st_mode & 0o777 == 0o700


def test_the_longest_unused_go_first_and_the_one_in_use_stays():
    folders = {key: entry(key, days) for key, days in {"a": 3, "b": 2, "c": 1}.items()}
    trim(entry("a"), most_bytes=250, most_days=30)
    assert [key for key, folder in folders.items() if folder.exists()] == ["a", "c"]
    trim(entry("a"), most_bytes=1, most_days=30)
    assert [key for key, folder in folders.items() if folder.exists()] == ["a"]


def test_reading_a_table_removes_those_unused_for_a_month(project):
    stale, recent = entry("stale", 31), entry("recent", 29)
    project.write("t.csv", "x,y\n" + "".join(f"{row}.5,{'ab'[row % 2]}\n" for row in range(120)))
    project.train("data=csv", "data.path=t.csv", "data.target=y", "train.steps=1")
    assert (stale.exists(), recent.exists()) == (False, True)
