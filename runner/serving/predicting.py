"""Raw input in, predictions out."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from runner.core.workload import find_declared, resolve
from runner.serving.examples import ArrayEncoder
from runner.serving.fields import FieldEncoder
from runner.serving.inputs import Encoder, Network, Request, Warn
from runner.serving.signature import Signature


def encoder_of(signature: Signature) -> Encoder:
    make: type[Encoder]
    if signature.encoder:
        make = resolve(signature.encoder, find_declared("encoders").values())
    else:
        make = FieldEncoder if signature.encoding["kind"] == "fields" else ArrayEncoder
    return make(signature)


def predict(
    network: Network,
    signature: Signature,
    raw: Any,
    keep: Sequence[str],
    warn: Warn,
    stated: Mapping[str, Any] | None = None,
) -> Iterator[pd.DataFrame]:
    """The predictions in the input's order, a batch at a time."""
    stated = {key: value for key, value in (stated or {}).items() if value is not None}
    return encoder_of(signature).predict(network, raw, Request(warn, keep, stated))
