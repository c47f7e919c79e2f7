"""One config on one device, on several, and in several processes."""

import json
import signal
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from runner.backends import tpu
from runner.backends.cluster import tf_config
from tests.conftest import unused_port
from tests.harness import TINY, assert_mirrored, mlflow_runs
from tests.training.test_engine import batches, everything, make_engine, run

PLAIN = (
    "model.widths=[16]",
    "train.steps=200",
    "train.log_every=1",
    "train.clip_norm=0.3",
    "train.micro_batches=2",
    "train.l2=0.001",
)
NOISY = (
    "model=convnet",
    "model.filters=[4]",
    "model.widths=[16]",
    "model.batch_norm=true",
    "train.ema=0.9",
    "train.steps=300",
    "checkpoint.every=33",
)
QUIET = ("tracking.mode=offline", "diagnostics.pictures=false")
MIRRORED = ("backend=mirrored", "backend.devices=2")


def start_pair(project, *words):
    """Two workers, started as a cluster's would be: the same command, and $TF_CONFIG."""
    addresses = [f"127.0.0.1:{unused_port()}" for _ in range(2)]
    words = words if words[0] == "resume" else ("backend=multi_worker", "backend.threads=1", *words)
    return [project.start(*words, env={"TF_CONFIG": tf_config(addresses, rank)}) for rank in (0, 1)]


def finish(workers):
    ended = [each.wait() for each in workers]
    assert [done.code for done in ended] == [0, 0], [done.err for done in ended]
    return ended


@pytest.fixture(scope="module")
def single(shared_project):
    return shared_project.train(*PLAIN)


@pytest.mark.parametrize(
    "backend",
    [
        MIRRORED,
        (*MIRRORED, "backend.xla=true"),
        ("backend=multi_worker", "backend.local_workers=2", "backend.trusted_network=true"),
    ],
    ids=["mirrored", "mirrored in XLA", "multi_worker"],
)
@pytest.mark.slow
def test_the_losses_are_those_of_one_device(isolated, single, backend):
    done = isolated("tracking.mode=offline", *PLAIN, *backend)
    assert "32 examples for each of 2 replicas" in done.err
    assert "Warning" not in done.err
    curves = isolated.run(done.id).curves
    for name in ("train/loss", "val/loss", "val/accuracy", "test/loss", "gradient_norm/global"):
        assert np.array(curves[name]) == pytest.approx(np.array(single.curve(name)), abs=1e-4)


@pytest.mark.slow
def test_each_replica_and_micro_batch_has_its_own_dropout_mask(project):
    project.write(
        "nets.py",
        """
        import keras, tensorflow as tf

        class Shown(keras.layers.Dropout):
            def call(self, x, training=False):
                if training:
                    mask = super().call(tf.ones([40]), training)
                    tf.print("mask", tf.strings.reduce_join(tf.as_string(mask > 0)))
                return x

        def net(spec, **unused):
            layers = [keras.layers.Flatten(), Shown(0.5), keras.layers.Dense(spec.outputs)]
            return keras.Sequential([keras.Input(spec.input_shape), *layers])
        """,
    )
    run = project.train(
        "model._target_=nets.net", "train.steps=3", "train.micro_batches=2", *MIRRORED
    )
    masks = [line for line in (run.path / "run.log").read_text().splitlines() if "mask" in line]
    assert len(masks) == len(set(masks)) == 3 * 2 * 2


@pytest.mark.slow
def test_mirrored_resumes_exactly_and_its_checkpoint_goes_on_elsewhere(tracked):
    unbroken = tracked.train(*NOISY, *MIRRORED)
    running, run = tracked.start(*NOISY, *MIRRORED, "id=hit"), tracked.run("hit")
    running.until(lambda: run.step > 70)
    running.signal(signal.SIGKILL)
    tracked("resume", "hit")
    assert (run.digest, run.result["exact"]) == (unbroken.digest, True)
    assert_mirrored(tracked.mlflow(), run)

    done = tracked("resume", unbroken.id, "backend=cpu", "train.steps=320")
    assert "replicas was 2 and is 1" in done.err
    losses = dict(unbroken.curve("val/loss"))
    assert losses[320] == pytest.approx(losses[300], rel=0.1)


@pytest.mark.slow
def test_workers_survive_a_death_and_a_signal_to_the_same_bits(isolated):
    _, assistant = finish(start_pair(isolated, *NOISY, *QUIET, "id=whole"))
    assert assistant.out == ""
    run, words = isolated.run("hit"), (*NOISY, "id=hit")

    chief, other = start_pair(isolated, *words)
    chief.until(lambda: run.step > 40)
    other.signal(signal.SIGKILL)
    done = chief.wait(seconds=60)
    assert (done.code, run.result["status"]) == (1, "failed")
    assert "Another worker has died" in done.err

    chief, other = start_pair(isolated, *words)
    chief.until(lambda: run.step > 120)
    assert (other.signal(signal.SIGTERM).code, chief.wait().code) == (143, 143)
    assert run.checkpoints[-1] == run.result["step"]

    chief, other = start_pair(isolated, "resume", "hit")
    chief.until(lambda: run.step > 200)
    chief.signal(signal.SIGKILL)
    assert other.wait(seconds=60).code != 0

    finish(start_pair(isolated, *words))
    assert (run.digest, run.result["exact"]) == (isolated.run("whole").digest, True)
    assert run.results_of_training == isolated.run("whole").results_of_training
    assert_mirrored(isolated.mlflow(), run)
    assert len(mlflow_runs(isolated.mlflow())) == 1


@pytest.mark.slow
def test_workers_find_each_other_through_slurms_variables(isolated):
    step = {
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "2",
    }
    words = (*TINY, *QUIET, "backend=multi_worker", f"backend.port={unused_port()}")
    chief, _ = finish([isolated.start(*words, env=step | {"SLURM_PROCID": rank}) for rank in "01"])
    assert "2 workers" in chief.err
    assert [each["status"] for each in isolated("runs", "--json").json] == ["finished"]


@pytest.mark.slow
def test_a_worker_that_never_comes_is_not_waited_for_for_ever(isolated):
    cluster = tf_config([f"127.0.0.1:{unused_port()}" for _ in range(2)], 0)
    done = isolated(
        *QUIET,
        "backend=multi_worker",
        "backend.join_minutes=0.02",
        env={"TF_CONFIG": cluster},
        code=1,
    )
    assert done.err.splitlines() == ["Waiting for the other workers, and giving up after 1.2 s…"]


@pytest.mark.slow
def test_workers_with_different_settings_are_refused(isolated):
    addresses = [f"127.0.0.1:{unused_port()}" for _ in range(2)]
    workers = [
        isolated.start(
            *QUIET,
            "backend=multi_worker",
            f"seed={rank}",
            env={"TF_CONFIG": tf_config(addresses, rank)},
        )
        for rank in (0, 1)
    ]
    ended = [each.wait() for each in workers]
    assert 0 not in [done.code for done in ended]
    assert "Worker 1 has other settings" in ended[0].err + ended[1].err


@pytest.mark.slow
def test_a_postmortem_replays_a_mirrored_run(project):
    project.train("optimizer=sgd", "optimizer.lr=1e4", *MIRRORED, code=5)
    assert project("postmortem", "last", "--json").json["cause"] == "rate"


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.slow
def test_mixed_precision_learns_and_is_saved_as_float32(project, precision):
    # Small, since some processors take a hundred times as long over bfloat16.
    words = (*TINY, "optimizer.lr=0.03", f"backend.precision={precision}")
    run = project.train(*words, "train.stop_at=25")
    project("resume", run.id)
    assert run.result["metrics"]["test/accuracy"] >= 0.9
    assert run.digest == project.train(*words).digest
    model = keras.models.load_model(run.path / "model.keras")
    assert {layer.compute_dtype for layer in model.layers} == {"float32"}


def test_an_overflow_under_loss_scaling_skips_the_step_and_halves_the_scale():
    def amplified():
        return [keras.layers.Dense(5, dtype="mixed_float16"), keras.layers.Rescaling(100.0)]

    engine = make_engine(amplified, loss_scaling=True)
    before = everything(engine)
    steps = run(engine, stop=2, lr=1e-4)
    assert (steps.non_finite, np.isfinite(steps.values["gradient_norm"]).any()) == (None, False)
    assert np.array_equal(everything(engine), before)
    assert engine.get_state()["loss_scale"][0] == 2**13
    for _ in range(3):
        run(engine, lr=1e-4)
    assert not np.array_equal(everything(engine), before)

    spoiled = batches() | {"inputs": np.full_like(batches()["inputs"], np.nan)}
    assert run(engine, spoiled).non_finite


def test_loss_scaling_does_not_change_the_size_of_a_step():
    scaled, plain = make_engine(loss_scaling=True, clip=True), make_engine(clip=True)
    for engine in (scaled, plain):
        run(engine, clip=0.9)
    assert everything(scaled) == pytest.approx(everything(plain), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "env", "expected"),
    [
        ("backend=gpu", {}, "found only the CPU"),
        ("backend=tpu", {}, "never looked up"),
        ("backend=tpu backend.address=my-tpu", {}, "never looked up"),
        ("backend=mirrored backend.devices=3", {}, "Try train.batch_size=66"),
        ("backend=mirrored backend.devices=[1,1]", {}, "each once"),
        ("backend=multi_worker", {}, "backend.local_workers=2"),
        ("backend=multi_worker backend.local_workers=0", {}, "backend.local_workers"),
        ("backend=multi_worker", {"TF_CONFIG": json.dumps({"cluster": {}})}, "should look like"),
        ("backend.precision=float16", {}, "mixed_float16"),
    ],
)
def test_absent_hardware_is_named_and_never_replaced(project, words, env, expected):
    assert expected in project(*words.split(), env={"CUDA_VISIBLE_DEVICES": ""} | env, code=2).err
    assert not project.home.exists()


def test_a_tpu_is_reached_only_at_the_address_given(monkeypatch):
    calls = []
    resolvers = tf.distribute.cluster_resolver
    monkeypatch.setattr(
        resolvers, "TPUClusterResolver", lambda **given: calls.append(given) or "it"
    )
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", calls.append)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", calls.append)
    monkeypatch.setattr(
        tf.distribute, "TPUStrategy", lambda it: SimpleNamespace(num_replicas_in_sync=8)
    )
    with pytest.raises(tpu.ConfigError, match="found only: CPU"):
        tpu.tpu(address="local")
    assert tpu.tpu(address="grpc://127.0.0.1:8470").devices == "8 TPU cores"
    assert calls == [{"tpu": "grpc://127.0.0.1:8470"}, "it", "it"]


def test_a_replicas_part_of_the_step_compiles_under_xla_with_static_shapes():
    engine = make_engine(
        lambda: [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)], micro_batches=2
    )
    share = {name: tf.constant(values[0]) for name, values in batches().items()}
    compiled = tf.function(engine.replica.compute_gradients, jit_compile=True, autograph=False)
    hlo = compiled.experimental_get_compiler_ir(
        share, tf.constant([1, 2], tf.int64), tf.constant(0, tf.int64), None
    )()
    assert "f32[8,4]" in hlo
