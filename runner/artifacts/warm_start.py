"""Loading into a model whichever stored weights fit it, by name and shape."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence

import keras

from runner.artifacts import adapted
from runner.artifacts.references import Location
from runner.artifacts.tensors import Tensor, tensors_at
from runner.errors import WeightsError
from runner.nn.keras_internals import all_layers, own_variables

_MOST_NAMES = 6


def warm_start(model: keras.Model, location: Location) -> list[str]:
    """Load the weights that fit. Returns lines that say what was loaded and what was not."""
    unused: dict[str, list[Tensor]] = defaultdict(list)
    for stored in tensors_at(location):
        unused[stored.layers[-1] if stored.layers else ""].append(stored)
    loaded, left, has_all_embeddings = 0, [], True
    for layer, index, variable in _slots(model):
        candidates = unused["" if layer is model else layer.name] or unused[layer.name]
        found = _nearest(candidates, variable, index)
        tensor = None if found is None else candidates.pop(found)
        if tensor and tensor.value.shape == tuple(variable.shape):
            variable.assign(tensor.value)
            loaded += 1
            continue
        has_all_embeddings &= not isinstance(layer, keras.layers.Embedding)
        if tensor is None:
            left.append(f"{variable.path} (not there)")
        else:
            there, here = _size(tensor.value.shape), _size(variable.shape)
            left.append(f"{variable.path} ({there} there, {here} here)")
    spare = [str(tensor) for tensors in unused.values() for tensor in tensors]
    if not loaded:
        raise WeightsError(
            f"Nothing in {location} fits this model by name and shape: {_list_names(left)}. "
            + (f"It has {_list_names(spare)}. " if spare else "")
            + "Choose the model that it was trained with."
        )
    lines = [f"{loaded} of {loaded + len(left)} tensors from {location}"]
    taken, kept = adapted.take_over(model, location, may_resize=has_all_embeddings)
    more = {
        "left as initialised": left,
        "not used": spare,
        "vocabulary replaced by the stored one": taken,
        "vocabulary kept, though the weights may belong to another": kept,
    }
    return lines + [f"{heading}: {_list_names(names)}" for heading, names in more.items() if names]


def _slots(model: keras.Model) -> Iterator[tuple[keras.Layer, int, keras.Variable]]:
    weights = set(map(id, model.weights))
    for layer in (model, *all_layers(model)):
        own = enumerate(own_variables(layer))
        yield from ((layer, index, weight) for index, weight in own if id(weight) in weights)


def _nearest(candidates: Sequence[Tensor], variable: keras.Variable, index: int) -> int | None:
    """The candidate for a variable. If layers share a name, their parents' names decide."""
    inside_out = variable.path.split("/")[-2::-1]
    fitting = [i for i, tensor in enumerate(candidates) if tensor.slot in (index, variable.name)]
    return max(
        fitting,
        key=lambda i: sum(map(operator.eq, inside_out, candidates[i].layers[::-1])),
        default=None,
    )


def _size(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _list_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
