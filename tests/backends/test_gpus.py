"""What is meant for GPUs, on logical CPUs and stand-ins."""

import importlib.metadata
import os
import threading
from dataclasses import replace
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from runner.artifacts.saving import write_saved_model
from runner.artifacts.signature import foreign_signature
from runner.backends import local, multi_worker
from runner.backends.xla import break_even_steps
from runner.config.compose import Composer
from runner.config.config import single_run
from runner.core.spec import Spec
from runner.datasets.prefetching import Prefetcher
from runner.errors import DataError
from runner.nn.step_cost import StepCost
from runner.run.hardware import Hardware
from runner.store import provenance
from runner.training.trainer import Hyperparams, Trainer
from runner.workers.pool import Pool
from runner.workers.shares import usable_gpus
from tests.harness import TINY
from tests.training.test_engine import BATCH, STEPS, batches, everything, make_engine

QUIET = ("tracking.mode=offline", "diagnostics.pictures=false")
SPEC = Spec(input_shape=(4,), outputs=3)


def a_gpu():
    return replace(local.cpu(), device_kind="GPU")


def log_placement():
    tf.debugging.set_log_device_placement(True)


@pytest.mark.slow
def test_no_gradient_is_summed_on_a_device_without_a_replica(project):
    words = ("backend=mirrored", "backend.devices=[1,2]", "train.l2=0.1", "train.clip_norm=1")
    done = project("model.widths=[]", "train.steps=1", *QUIET, *words, before=log_placement)
    lines = done.out.splitlines()
    sums = [line for line in lines if "while/" in line and ("(AddN)" in line or "(AddV2)" in line)]
    assert any("(AddN)" in line for line in sums)
    assert {line[-5:] for line in sums} == {"CPU:1", "CPU:2"}


@pytest.mark.slow
def test_a_teacher_works_on_several_devices_under_xla(project):
    project.train(*TINY, "id=teacher")
    words = (*TINY, "distill.teacher=teacher")
    single = project.train(*words)
    mirrored = project.train(*words, "backend=mirrored", "backend.xla=true")
    losses = [np.array(run.curve("train/distill_loss")) for run in (single, mirrored)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


class Numbered:
    """A stream of its steps' numbers."""

    def __init__(self, join=np.array, bad_step=None):
        self.step, self._join, self._bad_step = 0, join, bad_step

    def take(self, count):
        steps = range(self.step, self.step + count)
        if self._bad_step in steps:
            raise DataError("A bad record.")
        self.step += count
        return {"inputs": self._join([np.array([step]) for step in steps])}


@pytest.mark.parametrize("join", [np.array, list])
def test_reading_ahead_changes_no_batch(join):
    ahead, taken = Prefetcher.over(Numbered(join), has_varying_shapes=join is list), []
    for count in (1, 5, 5, 2, 2, 7, 1):
        taken.extend(batch := ahead.take(count)["inputs"])
        assert (len(batch), type(batch)) == (count, type(join([])))
        ahead.wait()
    assert np.concatenate(taken).tolist() == list(range(23))


def test_a_failure_to_read_ahead_waits_for_its_step():
    ahead = Prefetcher.over(Numbered(bad_step=3), has_varying_shapes=False)
    ahead.take(2)
    ahead.wait()
    with pytest.raises(DataError, match="A bad record"):
        ahead.take(2)


class Stacked:
    spec, act_every = SPEC, None

    def __init__(self):
        self.threads = set()

    def stream(self, *, step, batch_size, seed):
        steps = Numbered()

        def take(count):
            self.threads.add(threading.current_thread())
            rows = (step + steps.take(count)["inputs"][:, 0]) % STEPS
            return {name: values[rows] for name, values in batches().items()}

        return SimpleNamespace(take=take)


def test_only_a_gpu_reads_ahead_and_never_from_a_source_that_acts():
    engine, weights = make_engine(), []
    start = engine.get_state()
    for backend, acts, reads_ahead in [(local.cpu(), 0, 0), (a_gpu(), 0, 1), (a_gpu(), 2, 0)]:
        engine.backend, source = backend, Stacked()
        source.act_every = acts or None
        engine.set_state(start)
        trainer = Trainer(engine, source, Hyperparams(0, BATCH, 0.1, lambda _: 1, 0, None, None))
        for until in (1, 4, 5, 11):
            while trainer.step < until:
                trainer.run_steps(until)
        assert bool(source.threads - {threading.current_thread()}) == reads_ahead
        weights.append(everything(engine).tolist())
    assert weights[0] == weights[1] == weights[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "is_deterministic", "has_varying_shapes", "compiles"),
    [
        (lambda: keras.layers.Conv1D(2, 2), False, False, True),
        (lambda: keras.layers.Conv1D(2, 2), True, False, False),
        (lambda: keras.layers.Conv1D(2, 2), False, True, False),
        (lambda: keras.layers.GRU(2), False, False, False),
    ],
)
def test_auto_compiles_on_a_gpu(monkeypatch, layer, is_deterministic, has_varying_shapes, compiles):
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    model = keras.Sequential([keras.Input([4, 1]), layer()])
    settings = single_run(Composer(), []).settings
    source = SimpleNamespace(spec=SPEC, has_varying_shapes=has_varying_shapes)
    hardware = Hardware(a_gpu(), 1, is_deterministic, fast_paths=True)
    task = make_engine().task
    may_compile = hardware.step_config(settings, model, task, source).may_switch_xla
    assert (may_compile and break_even_steps(StepCost(), model, a_gpu()) == 0) is compiles


@pytest.mark.slow
def test_an_export_made_beside_a_gpu_has_no_cudnn_op(monkeypatch, tmp_path):
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    recurrent = keras.layers.Bidirectional(keras.layers.LSTM(2, return_sequences=True))
    model = keras.Sequential([keras.Input([3, 1]), recurrent, keras.layers.GRU(2)])
    traced = tf.function(model).get_concrete_function(tf.TensorSpec([None, 3, 1]))
    assert "CudnnRNN" in str(traced.graph.as_graph_def())
    write_saved_model(model, foreign_signature(model), tmp_path / "saved")
    stored = SavedModel.FromString((tmp_path / "saved/saved_model.pb").read_bytes())
    assert "CudnnRNN" not in str(stored)


@pytest.mark.slow
def test_a_sweep_leaves_out_a_gpu_that_tensorflow_cannot_use(project, monkeypatch):
    project.write("bin/nvidia-smi", "#!/bin/sh\necho GPU-0a1b\n").chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", f"{project.path}/bin:{os.environ['PATH']}")
    sweep = project.sweep(*TINY, "seed=0,1")
    assert "TensorFlow can use none" in sweep.done.err
    assert "'.[gpu]'" in sweep.done.err
    assert f"workers   {min(2, len(os.sched_getaffinity(0)))}, with" in sweep.done.err


def test_a_sweep_keeps_the_gpus_that_tensorflow_can_use():
    pool = SimpleNamespace(count_gpus=lambda among: len(set(among) - {"old"}))
    assert usable_gpus(["a", "old", "b"], pool) == ["a", "b"]


def test_each_worker_starts_with_a_gpu_of_its_own(monkeypatch):
    given = []
    server = SimpleNamespace(call=lambda what, environment, pipe: given.append(environment))
    monkeypatch.setattr("runner.workers.pool.ForkServer.importing", lambda modules, passed: server)
    pool = Pool(3, ["3", "5"], [])
    for _ in range(pool.size):
        pool._fork().connection.close()
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in given] == ["3", "5", "3"]


@pytest.fixture
def four_gpus(monkeypatch):
    """The list of those that are visible."""
    visible = list("abcd")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: list("abcd"))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: list(visible))
    monkeypatch.setattr(
        tf.config, "set_visible_devices", lambda gpus, kind: visible.__setitem__(slice(4), gpus)
    )
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda *_: None)
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: {})
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", lambda: None)
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", lambda *given: given)
    return visible


@pytest.mark.parametrize(
    ("tasks", "node", "task", "more", "expected", "method"),
    [
        ("2(x2)", 1, 1, {}, "cd", "NCCL"),
        ("1,4", 1, 2, {}, "c", "NCCL"),
        ("1,4", 0, 0, {}, "abcd", "NCCL"),
        ("8(x2)", 0, 5, {}, "b", "AUTO"),
        ("2(x2)", 0, 1, {"SLURM_GPUS_PER_TASK": "4"}, "abcd", "NCCL"),
        ("2(x2)", 0, 1, {"SLURM_GPUS_PER_TASK": "2", "SLURM_GPU_BIND": "none"}, "cd", "NCCL"),
    ],
)
def test_slurm_tasks_divide_a_nodes_gpus(
    monkeypatch, four_gpus, tasks, node, task, more, expected, method
):
    step = {"STEP_NODELIST": "n[1-2]", "STEP_NUM_TASKS": 4, "STEP_TASKS_PER_NODE": tasks}
    for name, value in (step | {"PROCID": 1, "NODEID": node, "LOCALID": task}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    for name, value in more.items():
        monkeypatch.setenv(name, value)
    for _ in range(2):  # A second run in the process does not divide its share again.
        local.auto()
        assert "".join(four_gpus) == expected
    four_gpus[:] = "abcd"
    monkeypatch.setattr(multi_worker.faulthandler, "dump_traceback_later", lambda *_, **__: None)
    _, options = multi_worker.multi_worker(local_workers=None, port=1, join_minutes=1).strategy
    assert ("".join(four_gpus), options.implementation.name) == (expected, method)


def test_running_a_model_takes_one_gpu_and_only_the_memory_that_it_needs(four_gpus):
    local.use_first_gpu()
    assert (four_gpus, os.environ["TF_FORCE_GPU_ALLOW_GROWTH"]) == (["a"], "true")


def test_tensorflow_has_a_version_whichever_build_is_installed(monkeypatch):
    def version(name):
        if name != "tensorflow-cpu":
            raise importlib.metadata.PackageNotFoundError(name)
        return "2.22.7"

    monkeypatch.setattr(importlib.metadata, "version", version)
    assert provenance.versions.__wrapped__()["tensorflow"] == "2.22.7"


def test_two_arm_processors_are_told_apart():
    core = "model name\t: ARMv8\nCPU implementer\t: 0x41\nCPU part\t: {}\nFeatures\t: fp\n"
    one, other = (provenance.processor_in(core.format(part)) for part in ("0xd0c", "0xd40"))
    assert one != other
    assert one == provenance.processor_in(core.format("0xd0c") * 64)
    assert provenance.processor_in("model name\t: AMD EPYC 7B12\n" * 2) == "AMD EPYC 7B12"
