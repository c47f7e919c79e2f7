"""Raw input for a model whose inputs are named, are text, or have a free length."""

import json
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from runner.core.batch import is_composite, name_of, nest
from runner.core.workload import load_declared
from runner.errors import ConfigError, DataError, did_you_mean
from runner.serving.cells import as_text, find_name
from runner.serving.examples import fits, read_array, scale_array
from runner.serving.inputs import Encoder, Inputs, Network, Request, Warn
from runner.serving.outputs import Array
from runner.serving.signature import Json, Signature

Columns = dict[str, Any]
Examples = Array | list[Array]
"""One input of every example: a list if their shapes differ."""

_ROWS_AT_A_TIME = 8192
_BATCH_SIZE = 256
_LINES = (".txt", ".text")


class FieldEncoder(Encoder):
    def predict(self, network: Network, raw: Any, request: Request) -> Iterator[pd.DataFrame]:
        for batches in _group_by_shape(raw, self.signature, request):
            yield (
                pd.concat(self.predict_batches(network, batches))
                .sort_index()
                .reset_index(drop=True)
            )

    def parse_request(self, data: Any) -> Any:
        given = _without_scalars(data)
        return [given] if isinstance(given, str | bytes) else given


def _without_scalars(data: Any) -> Any:
    """MLflow's server turns each single value of a request into an array."""
    if isinstance(data, dict):
        return {name: _without_scalars(value) for name, value in data.items()}
    if isinstance(data, list) and data and isinstance(data[0], dict):
        return list(map(_without_scalars, data))
    if isinstance(data, np.ndarray) and not data.ndim:
        return data.item()
    return data


def _group_by_shape(raw: Any, signature: Signature, request: Request) -> Iterator[list[Inputs]]:
    """Consecutive examples, in batches of equal shapes. `beside` is indexed by their positions.

    Nothing is padded, so that no prediction depends on the other examples.
    """
    fields = signature.input_fields
    columns = read_columns(raw, fields, request)
    examples = read_examples(columns, fields, request)
    count = _common_length({fields[key]["name"]: len(value) for key, value in examples.items()})
    beside = pd.DataFrame(_kept(columns, request.keep), pd.RangeIndex(count))
    scalings = signature.encoding.get("fields", {})
    size = signature.encoding.get("state_rows", _BATCH_SIZE)

    def batch(rows: list[int]) -> Inputs:
        arrays = {
            key: np.stack([each[row] for row in rows]) if isinstance(each, list) else each[rows]
            for key, each in examples.items()
        }
        arrays |= {key: scale_array(arrays[key], scaling) for key, scaling in scalings.items()}
        return Inputs(nest(arrays, "inputs"), beside.iloc[rows])

    at_a_time = size * -(-_ROWS_AT_A_TIME // size)
    for start in range(0, count, at_a_time):
        by_shapes = defaultdict(list)
        for row in range(start, min(start + at_a_time, count)):
            shapes = tuple(one[row].shape for one in examples.values() if isinstance(one, list))
            by_shapes[shapes].append(row)
        yield [
            batch(rows[first : first + size])
            for rows in by_shapes.values()
            for first in range(0, len(rows), size)
        ]


def read_columns(raw: Any, fields: dict[str, Json], request: Request) -> Columns:
    if isinstance(raw, str | Path):
        raw = _from_file(Path(raw).expanduser(), fields, request)
    return _columns(raw, fields)


def read_examples(
    columns: Columns, fields: dict[str, Json], request: Request
) -> dict[str, Examples]:
    given = _match_columns(columns, fields, request.keep)
    given |= {key: _packed(key, given[key], fields[key]) for key in filter(is_composite, fields)}
    if all(_is_one_example(given[key], field) for key, field in fields.items()):
        given = {key: [value] for key, value in given.items()}
    return {key: _examples(given[key], field, request.warn) for key, field in fields.items()}


def _packed(key: str, examples: Any, field: Json) -> Any:
    """A ragged or a sparse input, as the network takes it."""
    from runner.core.composite import Form  # Late, since it imports TensorFlow.

    form = Form.in_key(key)
    if isinstance(examples, pd.Series):
        examples = [_parse_cell(cell, field) for cell in examples]
    try:
        return form.pack(form.convert(examples))
    except (TypeError, ValueError) as error:
        raise DataError(f"The input {field['name']} takes {form.name} examples: {error}") from error


def _from_file(file: Path, fields: dict[str, Json], request: Request) -> Any:
    names, suffix = [field["name"] for field in fields.values()], file.suffix.lower()
    is_one_text = [field["dtype"] for field in fields.values()] == ["string"]
    if not _exists(file):
        hint = "Give texts as a list, or check the path." if is_one_text else "Check the path."
        raise ConfigError(f"{file!s:.200} does not exist. {hint}")
    if suffix == ".npy":
        return read_array(file, None)
    try:
        if suffix == ".npz":
            with np.load(file, allow_pickle=False) as arrays:
                return dict(arrays)
        if suffix in _LINES and is_one_text:
            text = file.read_text(request.stated.get("encoding", "utf-8-sig"))
            return text.removesuffix("\n").split("\n") if text else []
        # A table's own reader leaves out the cells that are lists.
        if suffix == ".parquet":
            return pd.read_parquet(file)
        if suffix == ".jsonl":
            return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
    except UnicodeError as error:
        raise DataError(f"{file} is not UTF-8. Name its encoding with --encoding.") from error
    except (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(f"{file} cannot be read: {error}") from error
    numbers = [field["name"] for field in fields.values() if field["dtype"] != "string"]
    return load_declared("readers", "columns")(file, names, numbers, request)


def _exists(file: Path) -> bool:
    try:
        return file.exists()
    except OSError:  # A text that is too long to be a path.
        return False


def _columns(raw: Any, fields: dict[str, Json]) -> Columns:
    """Whatever was given, by name."""
    names = [field["name"] for field in fields.values()]
    if isinstance(raw, pd.DataFrame):
        is_matrix = len(names) == 1 and [raw.shape[1]] == next(iter(fields.values()))["shape"]
        if is_matrix and names[0] not in raw.columns:
            return {names[0]: raw.to_numpy()}
        return {str(name): column for name, column in raw.items()}
    if isinstance(raw, Mapping):
        return dict(_flat(raw))
    if isinstance(raw, list | tuple) and raw and all(isinstance(row, Mapping) for row in raw):
        rows = [dict(_flat(row)) for row in raw]
        return {name: [row.get(name) for row in rows] for name in set().union(*rows)}
    if len(names) == 1:
        return {names[0]: raw}
    is_in_order = all(name_of(key).isdecimal() for key in fields)
    if is_in_order and isinstance(raw, list | tuple) and len(raw) == len(names):
        return dict(zip(names, raw, strict=True))
    raise DataError(
        f"This model takes {', '.join(names)}. Give them by name, in a dictionary, a table or an "
        ".npz file."
    )


def _flat(nested: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in nested.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _match_columns(columns: Columns, fields: dict[str, Json], keep: Sequence[str]) -> Columns:
    """Each input's values, by its key. A model's only input may be the only column, by any name."""
    others = [name for name in columns if name not in keep] or list(columns)
    only = others[0] if len(others) == len(fields) == 1 else None
    found = {}
    for key, field in fields.items():
        spellings = (field["name"], name_of(key), key, *(("x",) if key == "inputs" else ()))
        found[key] = next(filter(None, (find_name(one, columns) for one in spellings)), only)
    if absent := [fields[key]["name"] for key, name in found.items() if name is None]:
        fix = " Rename the right column, or give it alone." if len(fields) == 1 else ""
        raise DataError(
            f"The input lacks {', '.join(absent)}, which the model needs. It has: "
            f"{', '.join(columns)}.{fix}"
        )
    return {key: columns[name] for key, name in found.items() if name is not None}


def _kept(columns: Columns, keep: Sequence[str]) -> dict[str, Any]:
    kept = {}
    for wanted in keep:
        if (name := find_name(wanted, columns)) is None:
            hint = did_you_mean(wanted, columns)
            raise ConfigError(f"The input has no column {wanted}, which --keep names. {hint}")
        values = columns[name]
        is_scalar = isinstance(values, str) or not np.iterable(values)
        kept[name] = [values] if is_scalar else list(values)
    return kept


def _common_length(lengths: dict[str, int]) -> int:
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise DataError(f"The inputs need equally many examples, but {listed}.")
    if not (count := max(lengths.values())):
        raise DataError("The input has no examples.")
    return count


def _is_one_example(values: Any, field: Json) -> bool:
    if isinstance(values, str | bytes) or not np.iterable(values) or not isinstance(values, Sized):
        return True
    if isinstance(values, pd.Series) or not len(values):
        return False
    array = _rectangular(values)
    is_written_out = field["dtype"] != "string" and array.dtype.kind in "OU"
    return not is_written_out and fits(array.shape, field["shape"])


def _rectangular(values: Any) -> Array:
    """As one array. Its cells are arrays themselves where their lengths differ."""
    if isinstance(values, list | tuple) and values and isinstance(values[0], str | bytes):
        return np.array(values, object)  # NumPy's own type would make each as long as the longest.
    try:
        return np.asarray(values)
    except ValueError:
        return np.fromiter(values, object)


def _examples(values: Any, field: Json, warn: Warn) -> Examples:
    if isinstance(values, str | bytes) or not np.iterable(values):
        raise DataError(f"The input {field['name']} needs a value for each example, and has one.")
    array = _rectangular(values)
    convert: Callable[[Array, Json, Warn], Array] = (
        _texts if field["dtype"] == "string" else _numbers
    )
    holds_arrays = field["shape"] and array.ndim == 1 and array.dtype.kind in "OU"
    if not (holds_arrays and any(np.ndim(_parse_cell(cell, field)) for cell in array[:1])):
        return _fit_last_axis(convert(array, field, warn), field)
    rows = (_rectangular(_parse_cell(cell, field))[None] for cell in array)
    return [_fit_last_axis(convert(row, field, warn), field)[0] for row in rows]


def _parse_cell(cell: Any, field: Json) -> Any:
    """In a table's cell, several values are written as in JSON: `[4, 8, 15]`."""
    is_one_text = field["dtype"] == "string" and field["shape"] == [1]
    if is_one_text or not (isinstance(cell, str) and cell.lstrip().startswith("[")):
        return cell
    try:
        return json.loads(cell)
    except ValueError:
        raise DataError(
            f"The input {field['name']} holds {cell!r:.60}. Write a list as in JSON: [4, 8, 15]."
        ) from None


def _fit_last_axis(array: Array, field: Json) -> Array:
    """An axis of size 1 at the end may be missing, or spare."""
    wanted, found = field["shape"], array.shape[1:]
    for shape in (found, (*found, 1), found[:-1] if found[-1:] == (1,) else found):
        is_guess = len(shape) > len(found) and wanted[-1:] != [1]
        if fits(shape, wanted) and not is_guess:
            return array.reshape(len(array), *shape)
    if not len(array):
        return array
    raise DataError(
        f"The input {field['name']} takes examples of shape {tuple(wanted)}, and these are {found}."
    )


def _texts(array: Array, field: Json, warn: Warn) -> Array:
    """As bytes. An empty cell is an empty text, as it is in a file."""
    cells = array.ravel().tolist()
    if odd := [cell for cell in cells if not isinstance(cell, str | bytes)]:
        if any(map(np.ndim, odd)):
            raise DataError(f"The input {field['name']} takes a text, and was given a list.")
        warn(
            f"the input {field['name']} takes text, so {len(odd):,} numbers or missing values were "
            f"written out: {odd[0]!r} as {_bytes(odd[0]).decode()!r}. Give them as text."
        )
    return np.array(list(map(_bytes, cells)), object).reshape(array.shape)


def _bytes(cell: Any) -> bytes:
    if isinstance(cell, bytes):
        return cell
    text = cell if isinstance(cell, str) else "" if pd.isna(cell) else as_text(cell)
    return text.encode(errors="replace")


def _numbers(array: Array, field: Json, warn: Warn) -> Array:
    name, dtype = field["name"], np.dtype(field["dtype"])
    if array.dtype.kind not in "biuf":
        cells = pd.Series(array.ravel(), dtype=object)
        booleans = cells.astype(str).str.strip().str.lower().map({"true": 1, "false": 0})
        numbers = pd.to_numeric(cells.where(booleans.isna(), booleans), errors="coerce")
        if len(bad := np.flatnonzero(numbers.isna())):
            where = f" in example {bad[0] + 1}" if array.ndim == 1 else ""
            raise DataError(
                f"The input {name} takes numbers, and has {cells[bad[0]]!r:.60}{where}."
            )
        array = numbers.to_numpy().reshape(array.shape)
    if not np.isfinite(array).all():
        raise DataError(f"The input {name} holds NaN or infinity. Replace those values.")
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    if dtype.kind != "f" and (changed := array[cast != array]).size:
        raise DataError(f"The input {name} takes {dtype} values, and {changed[0]} is not one.")
    return cast
