"""Whatever `compile` takes, compared with `fit` from equal weights and batches."""

import keras
import numpy as np
import pytest

from runner.config.compose import Composer
from runner.config.config import single_run
from runner.core.batch import nest
from runner.core.spec import Spec
from runner.errors import ConfigError
from runner.nn.internals import swapping
from runner.nn.raw_inputs import raw_inputs
from runner.run.build import build
from tests.factory import programs
from tests.harness import slow_except

BATCH, STEPS = 16, 8


def words_for(model, data, *more):
    module = programs.__name__
    own = [f"model._target_={module}.{model}", f"data._target_={module}.{data}"]
    size = [] if data == "ragged_sentences" else [f"train.batch_size={BATCH}"]
    return ["model=custom", "data=custom", *own, *size, f"train.steps={STEPS}", *more]


def built(model, data, *more):
    config = single_run(Composer(), words_for(model, data, *more))
    return build(config, is_at_start=True)


def trained(run, steps=STEPS):
    """Each step's loss and metrics."""
    rows = []
    while run.trainer.step < steps:
        results = run.trainer.run_steps(steps)
        loss = sum(results.values[name] for name in (*run.trainer.engine.terms, "reg_loss"))
        columns = {"loss": loss, **results.metrics}
        rows += [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
    return rows


def assert_as_in_keras(run, twin, data, **options):
    model, trainer = run.trainer.engine.model, run.trainer
    taken = trainer.source.stream(step=0, batch_size=trainer.hyperparams.batch_size, seed=0)
    taken = taken.take(STEPS)
    batches = [{key: rows[step] for key, rows in taken.items()} for step in range(STEPS)]
    twin(nest(batches[0], "inputs"))
    twin.set_weights(model.get_weights())
    losses = []
    for batch, ours in zip(batches, trained(run), strict=True):
        parts = (nest(batch, part) for part in ("inputs", "targets", "weights"))
        with swapping(twin, {"reset_metrics": lambda: None}):  # They accumulate, as in `fit`.
            theirs = twin.train_on_batch(*parts, return_dict=True, **options)
        losses.append(ours["loss"])
        sizes = [len(next(iter(each.values()))) for each in batches[: len(losses)]]
        assert ours | {"loss": np.average(losses, weights=sizes)} == pytest.approx(theirs, rel=1e-4)
    for ours, theirs in zip(model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)
    val = getattr(programs, data)()["val"]
    size = {} if data == "ragged_sentences" else {"batch_size": BATCH}
    x, y, weights = keras.utils.unpack_x_y_sample_weight(val)
    theirs = twin.evaluate(x, y, sample_weight=weights, verbose=0, return_dict=True, **size)
    if isinstance(y, dict):  # Keras's loss for each output is true only if the batches are equal.
        theirs = twin.evaluate(x, y, len(y["kind"]), 0, weights, return_dict=True)
    assert run.evaluation.scores("val") == pytest.approx(theirs, rel=1e-4)


CASES = [
    "regressor numbers",
    "classifier classes",
    "scheduled numbers",
    "scheduled numbers train.micro_batches=2",
    "accumulating numbers",
    "two_headed listings",
    "two_headed listings train.micro_batches=4",
    "two_headed listings backend.xla=true",
    "two_headed listings backend.xla=true train.micro_batches=2",
    "tagger sentences",
    "tagger ragged_sentences data.live=true",
    "endpoint unlabelled",
    "own_loss numbers",
]


@pytest.mark.parametrize("case", slow_except(CASES, "two_headed listings", "tagger sentences"))
def test_a_compiled_model_trains_and_scores_as_in_keras(case):
    model, data, *more = case.split()
    assert_as_in_keras(built(model, data, *more), getattr(programs, model)(), data)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["rmsprop optimizer.momentum=0.5", "adadelta"])
def test_xla_changes_no_update_of_an_embedding(words):
    def weights(xla):
        run = built("two_headed", "listings", *f"optimizer={words} backend.xla={xla}".split())
        trained(run)
        assert run.trainer.engine.step_config.xla == xla
        return run.trainer.engine.model.get_weights()

    for ours, theirs in zip(weights(xla=True), weights(xla=False), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_auto_does_not_compile_micro_batches_with_a_sparse_gradient():
    runs = (built("two_headed", "listings", f"train.micro_batches={count}") for count in (1, 2))
    assert [run.trainer.engine.step_config.may_switch_xla for run in runs] == [True, False]


@pytest.mark.slow
def test_class_weights_count_in_training_alone():
    run = built("classifier", "classes", "task.class_weights={0:5,2:0.5}")
    assert_as_in_keras(run, programs.classifier(), "classes", class_weight={0: 5, 1: 1, 2: 0.5})


@pytest.mark.slow
def test_settings_change_the_compiled_loss_and_optimizer():
    function = f"{{_target_:{programs.__name__}.cubed_error,power:1.5}}"
    typed = "optimizer.lr=0.02", "+optimizer.nesterov=true", f"task.loss={function}"
    run, twin = built("regressor", "numbers", *typed), programs.regressor()
    twin.compile(
        keras.optimizers.SGD(0.02, momentum=0.5, nesterov=True),
        lambda y_true, y_pred: programs.cubed_error(y_true, y_pred, 1.5),
        metrics=["mse"],
    )
    assert_as_in_keras(run, twin, "numbers")


@pytest.mark.slow
def test_a_loss_by_output_keeps_the_other_losses_and_the_weights():
    run, twin = built("two_headed", "listings", "task.loss={price:mae}"), programs.two_headed()
    arguments = twin.get_compile_config()
    twin.compile_from_config(arguments | {"loss": arguments["loss"] | {"price": "mae"}})
    assert_as_in_keras(run, twin, "listings")


def test_the_record_and_the_header_tell_what_was_used():
    run = built("regressor", "numbers")
    used = run.config.settings.pinned.used
    assert (used["optimizer.lr"], used["optimizer.momentum"], used["model.width"]) == (0.05, 0.5, 5)
    assert run.notes == {
        "loss": ["mae + the layers' own losses, as compiled"],
        "optimizer": ["SGD, lr 0.05, momentum 0.5, as compiled"],
    }


def test_a_chosen_optimizer_or_task_replaces_the_compiled_one():
    run = built("regressor", "numbers", "optimizer=adam", "task=regression")
    assert type(run.trainer.engine.optimizer) is keras.optimizers.Adam
    assert "targets that are centred" in run.notes["loss"][0]
    assert "replaces" in run.notes["loss"][1]
    assert "replaces the compiled SGD" in run.notes["optimizer"][1]


def test_the_rate_scales_a_compiled_schedule_and_leaves_the_model_alone():
    run = built("scheduled", "numbers", "optimizer.lr=0.3")
    own = run.trainer.engine.model.optimizer.get_config()["learning_rate"]
    schedule = keras.optimizers.schedules.deserialize(own)
    rates = [run.trainer.hyperparams.lr_at(step) for step in range(STEPS)]
    assert rates == pytest.approx([3 * float(schedule(step)) for step in range(STEPS)], rel=1e-5)


def test_a_compiled_average_becomes_ours():
    run = built("averaging", "numbers")
    assert run.trainer.hyperparams.ema == 0.9
    assert run.trainer.engine.get_state()["average"]
    assert "train.ema=0.9" in run.notes["optimizer"][1]


def test_a_model_may_override_only_its_test_step():
    run = built("own_test", "numbers")
    (x, y), model = programs.numbers()["val"], run.trainer.engine.model
    wanted = {"loss": np.abs(model(x) - 2 * y).mean(), "first": x[:, 0].mean()}
    assert run.evaluation.scores("val") == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("model", ["linear +model.activation=sigmoid", "reshaped_sigmoid"])
def test_cross_entropy_on_fractions_is_that_of_the_probabilities(model):
    name, *more = model.split()
    run = built(name, "fractions", "task.loss=binary_crossentropy", *more)
    network, batch = run.trainer.engine.model, run.trainer.next_batch()

    def wanted(x, y):
        probs = network(x).numpy()
        return pytest.approx(-np.mean(y * np.log(probs) + (1 - y) * np.log(1 - probs)), rel=1e-4)

    assert run.evaluation.scores("val")["loss"] == wanted(*programs.fractions()["val"])
    first = wanted(batch["inputs"], batch["targets"])
    assert trained(run, 1)[0]["loss"] == first


def test_soft_labels_are_classified():
    run = built("linear", "soft_labels", "+model.units=3", "+model.activation=softmax")
    batch = run.trainer.next_batch()
    probs, targets = run.trainer.engine.model(batch["inputs"]).numpy(), batch["targets"]
    wanted = {
        "loss": -(targets * np.log(probs)).sum(1).mean(),
        "accuracy": (probs.argmax(1) == targets.argmax(1)).mean(),
    }
    assert trained(run, 1)[0] == pytest.approx(wanted, rel=1e-5)
    assert run.evaluation.scores("val").keys() == wanted.keys()


UNCOMPILED = {
    "autoencoder images": ("MeanSquaredError", {"loss"}),
    "siamese pairs": ("cross-entropy on logits", {"loss", "accuracy"}),
    "plain_two_headed listings": (
        "price: MeanSquaredError, kind: SparseCategoricalCrossentropy",
        {"loss", "price_loss", "kind_loss", "kind_accuracy"},
    ),
}


@pytest.mark.parametrize("case", slow_except(list(UNCOMPILED), "siamese pairs"))
def test_an_uncompiled_model_gets_a_loss_that_fits(case):
    run, (loss, names) = built(*case.split(), "optimizer.lr=0.02"), UNCOMPILED[case]
    before = run.evaluation.scores("val")
    assert (run.notes["loss"], before.keys(), trained(run)[0].keys()) == (
        [loss],
        names,
        names,
    )
    assert run.evaluation.scores("val")["loss"] < before["loss"]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("regressor numbers optimizer.beta_1=0.5", "compiled SGD has no optimizer.beta_1"),
        ("classifier classes task.label_smoothing=0.1", "task.label_smoothing does not reach"),
        ("two_headed listings task.loss={prize:mae}", "task.loss.prize names no output"),
        ("two_headed listings task.class_weights=[1,2,3]", "needs one output"),
        ("linear unlabelled", "There is no loss"),
        ("linear fractions task.loss=binary_crossentropy", "does not end in a sigmoid"),
        ("siamese pairs learner=channel_prune", "needs one input"),
    ],
)
def test_what_cannot_be_honoured_is_refused(case, message):
    with pytest.raises(ConfigError, match=message):
        built(*case.split()).trace()


@pytest.mark.parametrize(
    ("stack", "is_raw"),
    [
        (lambda: [keras.layers.Flatten(), keras.layers.Embedding(256, 2)], True),
        (lambda: [keras.layers.RandomFlip(), keras.layers.Rescaling(1 / 255)], True),
        (lambda: [keras.layers.Dense(2), keras.layers.Rescaling(2)], False),
    ],
)
def test_an_input_is_raw_if_no_weights_come_before_its_rescaling_or_embedding(stack, is_raw):
    found = raw_inputs(keras.Sequential(stack()), Spec(input_shape=(2, 2, 1), outputs=2))
    assert found == ({"inputs"} if is_raw else set())


@pytest.mark.slow
@pytest.mark.parametrize("case", ["two_headed listings", "scheduled numbers", "own_loss numbers"])
def test_two_devices_give_the_losses_of_one(project, case):
    words = words_for(*case.split(), "train.clip_norm=1", "train.ema=0.5")
    one, two = (project.train(*words, *more) for more in ([], ["backend=mirrored"]))
    for metric in ("train/loss", "val/loss"):
        assert dict(two.curve(metric)) == pytest.approx(dict(one.curve(metric)), rel=1e-4)


@pytest.mark.slow
def test_the_postmortem_replays_a_compiled_model(project):
    run = project.train(*words_for("two_headed", "listings", "optimizer.lr=1e30"), code=5)
    assert run.result["status"] == "diverged"
    assert "rate" in project("postmortem", run.id).out
