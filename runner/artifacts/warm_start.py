"""Loading into a model whichever stored weights fit it, by name and shape."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence

import keras

from runner.artifacts.references import Location
from runner.artifacts.tensors import Tensor, tensors_at
from runner.errors import WeightsError
from runner.nn.variables import all_layers

_MOST_NAMES = 6


def warm_start(model: keras.Model, location: Location) -> list[str]:
    """Returns the lines that say what was loaded and what was left."""
    unused: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in tensors_at(location):
        unused[tensor.layers[-1] if tensor.layers else ""].append(tensor)
    loaded, left = 0, []
    for layer, place, variable in _slots(model):
        candidates = unused["" if layer is model else layer.name] or unused[layer.name]
        found = _nearest(candidates, variable, place)
        if found is None:
            left.append(f"{variable.path} (not there)")
            continue
        tensor = candidates.pop(found)
        if tensor.value.shape == tuple(variable.shape):
            variable.assign(tensor.value)
            loaded += 1
        else:
            there, here = _size(tensor.value.shape), _size(variable.shape)
            left.append(f"{variable.path} ({there} there, {here} here)")
    spare = [str(tensor) for tensors in unused.values() for tensor in tensors]
    if not loaded:
        raise WeightsError(
            f"Nothing in {location} fits this model by name and shape: {_listed(left)}. "
            + (f"It has {_listed(spare)}. " if spare else "")
            + "Choose the model that it was trained with."
        )
    lines = [f"{loaded} of {loaded + len(left)} tensors from {location}"]
    more = {"left as initialised": left, "not used": spare}
    return lines + [f"{heading}: {_listed(names)}" for heading, names in more.items() if names]


def _slots(model: keras.Model) -> Iterator[tuple[keras.Layer, int, keras.Variable]]:
    weights = set(map(id, model.weights))
    for layer in (model, *all_layers(model)):
        # The order in which Keras saves a layer's own variables. It offers this only privately.
        own = (*layer._trainable_variables, *layer._non_trainable_variables)
        yield from ((layer, place, each) for place, each in enumerate(own) if id(each) in weights)


def _nearest(candidates: Sequence[Tensor], variable: keras.Variable, place: int) -> int | None:
    """Layers inside different layers can share a name. Then the names around them decide."""
    inside_out = variable.path.split("/")[-2::-1]
    fitting = [
        index for index, each in enumerate(candidates) if each.slot in (place, variable.name)
    ]
    return max(
        fitting,
        key=lambda index: sum(map(operator.eq, inside_out, candidates[index].layers[::-1])),
        default=None,
    )


def _size(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return ", ".join(names[:_MOST_NAMES]) + more
