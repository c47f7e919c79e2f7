"""An MLflow that lacks a private part is refused by its version."""

import mlflow
import pytest

from runner.errors import TrialrunError
from runner.tracking.mlflow_internals import probe


def test_a_missing_private_part_names_the_version(monkeypatch):
    probe()
    monkeypatch.delattr("mlflow.store.db.utils._verify_schema")
    probe.cache_clear()
    with pytest.raises(TrialrunError, match=f"MLflow {mlflow.__version__} .*_verify_schema"):
        probe()
