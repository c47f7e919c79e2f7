"""What a run's validation scores are a measure of, so that a sweep compares only like with like."""

import hashlib
import inspect
import json
from collections import defaultdict
from numbers import Real
from typing import Any

import keras
import numpy as np

from runner.core.source import Array, Source, source_extras
from runner.keras_fit.compile_arguments import describe
from runner.nn.keras_internals import all_layers, compile_arguments, holders_of_numbers
from runner.run.build import Build
from runner.training.adapter import adapter_of
from runner.training.baselines import plain_name
from runner.utils.digests import digest_of

_ROWS = 256
_NOT_OF_THE_VALUE = ("axis", "from_logits")


def describe_validation(built: Build, *, with_examples: bool = True) -> dict[str, str]:
    """Texts that are equal for two runs whose scores compare. What is not known is left out."""
    source, model = built.trainer.source, built.trainer.engine.model
    if not source.size("val"):
        return {}
    found, extras = {}, source_extras(source)
    named = source.size("val"), built.config.settings.data.arguments.get("val_path")
    if hasattr(source, "pipelines"):
        # An extra pass would move the user's generators on. Their size is told by their batches.
        codes = digest_of(np.asarray(extras.split_codes))
        found[f"examples {extras.batch_size}"] = json.dumps([*named, codes])
    elif with_examples:
        found["examples"] = json.dumps([*named, _digest_examples(source)])
    if scale := built.signature.decoding.get("scale"):
        found["units"] = json.dumps(scale)
    if adapter_of(built.task).is_models_own:
        compiled = compile_arguments(model)
        penalties = [
            *(weight.regularizer for weight in model.weights),
            *(layer.activity_regularizer for layer in all_layers(model)),
        ]
        found["penalties"] = str(sorted({_spell(one) for one in penalties if one}))
        losses = keras.tree.flatten([compiled.get("loss"), compiled.get("loss_weights")])
        found["loss"] = str([_spell(one) for one in losses if one is not None])
    return found


def _digest_examples(source: Source) -> list[str]:
    """Their rows, targets and weights. The inputs are for a trial to encode as it likes."""
    digests: dict[str, Any] = defaultdict(hashlib.sha256)
    first = None
    for batch in source.batches("val", _ROWS):
        if "index" in batch:  # Their rows may follow those of a longer training file.
            first = batch["index"][0] if first is None else first
            batch = batch | {"index": batch["index"] - first}
        for key, values in batch.items():
            if key.partition("/")[0] != "inputs":
                digests[key].update(_bytes_of(np.asarray(values)))
    return [digests[key].hexdigest() for key in sorted(digests)]


def _bytes_of(values: Array) -> bytes:
    """Joined up, they are the same for any batch size, which a script's source keeps as its own."""
    if values.dtype.kind in "OSU":
        return "".join(digest_of(np.array(row)) for row in values.tolist()).encode()
    return values.tobytes()


def _spell(part: Any) -> str:
    """A loss, its weight or a regularizer, with the numbers that it holds or closes over."""
    if isinstance(part, Real):
        return str(float(part))
    if inspect.isfunction(part):
        closure = inspect.getclosurevars(part)
        # A whole number at a script's top is more likely its batch size than a part of the loss.
        floats = {name: one for name, one in closure.globals.items() if type(one) is float}
        held = [dict(closure.nonlocals), floats]
    else:
        held = holders_of_numbers(part) if hasattr(part, "__dict__") else []
    numbers = {
        name: float(value)
        for holder in [*held, getattr(part, "keywords", {})]
        for name, value in holder.items()
        if isinstance(value, Real) and value and name not in _NOT_OF_THE_VALUE
    }
    return f"{plain_name(describe(part))}{sorted(numbers.items())}"
