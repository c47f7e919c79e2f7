"""Making the signature that is stored with a model, and reading shapes back from it."""

import json
from dataclasses import asdict, fields
from typing import Any

from runner.config.config import Config
from runner.core.source import Source, source_extras
from runner.core.spec import Spec
from runner.core.task import Task, task_extras
from runner.serving.signature import Signature
from runner.utils.redaction import redact_values

_FOR_SCORING = ("choices", "data", "task", "objective")


def signature_of(config: Config, source: Source, task: Task) -> Signature:
    spec, tree = source.spec, config.tree
    settings = {key: tree[key] for key in _FOR_SCORING} | {
        "batch_size": tree["train"]["batch_size"],
        "rules": config.settings.pinned.rules,
        "data_digest": source.digest,
        "data_pins": source_extras(source).pins,
    }
    signature = Signature(
        inputs={"dtype": spec.input_dtype, "shape": spec.input_shape},
        outputs={"dtype": "float32", "shape": task.output_shape},
        classes=list(spec.classes or map(str, range(spec.outputs))),
        encoding=source_extras(source).encoding or {"kind": "tensors"},
        decoding=task_extras(task).decoding,
        spec=asdict(spec),
        settings=redact_values(settings),
    )
    return Signature(**json.loads(signature.to_json()))  # As it will be once it is read back.


def spec_of(signature: Signature) -> Spec:
    stored = signature.spec or {
        "input_shape": signature.inputs["shape"],
        "input_dtype": signature.inputs["dtype"],
        "outputs": len(signature.classes),
        "classes": signature.classes,
    }
    known = {field.name for field in fields(Spec)} & stored.keys()
    values: dict[str, Any] = {
        name: tuple(stored[name]) if isinstance(stored[name], list) else stored[name]
        for name in known
    }
    return Spec(**values)


def accepted_shape(signature: Signature) -> list[int | None]:
    """The shape of one input, with None where the model takes any length."""
    shape, encoding = signature.input_shape, signature.encoding
    # A signature without this key keeps the rule that it was stored under.
    has_any_length = encoding.get("any_length", encoding["kind"] == "bytes")
    return [None, *shape[1:]] if has_any_length else [*shape]
