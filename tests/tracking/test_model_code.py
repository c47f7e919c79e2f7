"""What a logged model carries, and the interface by which a workload reaches the core."""

import json
import subprocess
import sys
from dataclasses import fields

import pytest
from mlflow.models import Model

from runner.core.workload import Workload, find_declared, find_workloads
from runner.errors import ConfigError
from runner.serving.outputs import decoder_of
from runner.serving.predicting import encoder_of
from runner.serving.signature import Signature
from runner.store import migrate
from runner.store.folder import folder_at
from runner.tracking.model import _write_package
from runner.tracking.model_code import find_modules, find_requirements, write_code
from tests.harness import ROOT

DIGITS = ROOT / "tests/fixtures/release-2/digits/finished"
# MLflow itself needs pyarrow and Pillow.
WITHOUT_OURS = """
import sys
sys.modules.update(dict.fromkeys(["runner", "chardet", "python_calamine", "sgfmill"]))
"""
CARRIED = {
    ("tensors", "class"): set(),
    ("fields", "outputs"): set(),
    ("arrays", "class"): {"images"},
    ("arrays", "actions"): {"images", "q_learning"},
    ("images", "characters"): {"images", "captcha"},
    ("images", "pixels"): {"images", "segmentation"},
    ("table", "value"): {"tables"},
    ("series", "future"): {"tables", "forecasts"},
    ("go", "go"): {"go"},
    ("bytes", "bytes"): {"bytes"},
}


def signature_for(encoding, decoding, **names):
    return Signature(
        inputs={"dtype": "float32", "shape": [8, 8, 1]},
        outputs={"dtype": "float32", "shape": [2]},
        classes=[],
        encoding={"kind": encoding, "scale": 255},
        decoding={"kind": decoding},
        **names,
    )


def run_alone(code, folder):
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("kinds", "workloads"), CARRIED.items())
def test_a_model_carries_only_its_own_workloads(kinds, workloads):
    modules = find_modules(signature_for(*kinds))
    packages = [module.split(".")[1:] for module in modules]
    assert {name[1] for name in packages if name[0] == "workloads" and name[1:]} == workloads
    assert {name[0] for name in packages} == {"core", "errors", "serving", "workloads"}
    requirements = find_requirements(modules)
    assert ("pyarrow" in requirements) == ("tables" in workloads)
    assert ("pillow" in requirements) == ("images" in workloads)


@pytest.mark.slow
def test_each_copy_finds_its_encoder_and_decoder_without_trialrun(tmp_path):
    code = "import sys\nsys.modules['runner'] = None\n"
    for kinds in CARRIED:
        signature = signature_for(*kinds)
        package = write_code(find_modules(signature), tmp_path)
        code += (
            f"from {package}.serving import outputs, predicting, signature\n"
            f"own = signature.Signature(**{vars(signature)!r})\n"
            "print(type(predicting.encoder_of(own)).__name__, end=' ')\n"
            "print(type(outputs.decoder_of(own)).__name__)\n"
        )
    found = [line.split() for line in run_alone(code, tmp_path).splitlines()]
    signatures = [signature_for(*kinds) for kinds in CARRIED]
    assert found == [
        [type(of(one)).__name__ for of in (encoder_of, decoder_of)] for one in signatures
    ]


@pytest.mark.slow
def test_a_model_of_digits_is_served_without_the_libraries_of_tables(tmp_path):
    _write_package(tmp_path, folder_at(DIGITS), Model())
    required = (tmp_path / "requirements.txt").read_text().split()
    assert [line.partition("=")[0] for line in required] == [
        "mlflow",
        "tensorflow",
        "keras",
        "pandas",
    ]
    assert [file.name for file in tmp_path.glob("code/*/workloads/*")] == ["__init__.py"]
    serve = """
import mlflow.pyfunc, numpy
print(mlflow.pyfunc.load_model(".").predict(numpy.ones((2, 8, 8, 1), "float32")).shape)
"""
    assert run_alone(WITHOUT_OURS + serve, tmp_path).strip() == "(2, 10)"


@pytest.mark.parametrize("name", ["os.system", "runner.workloads.go.converting.convert"])
def test_a_signature_can_name_only_what_a_workload_declares(name):
    signature = signature_for("table", "class", encoder=name, decoder=name)
    for find in (encoder_of, decoder_of):
        with pytest.raises(ConfigError, match="none of trialrun's workloads declares"):
            find(signature)


def test_a_stored_signature_gets_fields_and_the_names_of_its_workload():
    side = {"dtype": "float32", "shape": [9, 9, 17]}
    kinds = {"encoding": {"kind": "go"}, "decoding": {"kind": "go"}}
    stored = {"format": 1, "inputs": side, "outputs": side, "classes": []} | kinds
    written = json.loads(migrate.signature(json.dumps(stored), "a test").to_json())
    assert written["inputs"]["fields"] == {"inputs": side | {"name": "inputs"}}
    assert written["encoder"] == "runner.workloads.go.predicting.PositionEncoder"
    assert written["decoder"] == "runner.workloads.go.predicting.MoveDecoder"


def test_no_two_workloads_declare_one_key():
    parts = [part.name for part in fields(Workload) if getattr(Workload(), part.name) == {}]
    for part in parts:
        keys = [key for workload in find_workloads().values() for key in getattr(workload, part)]
        assert sorted(keys) == sorted(find_declared(part))
