"""Marks for the arguments of the groups' options, such as `data.target` or `model.options`.

An argument's type is checked against the signature of its `_target_`, which takes TensorFlow to
import. Its marks are needed before that, so they are declared here. Most arguments need none.
"""

from typing import Annotated, Any

from runner.config.marks import Decides, Mark, OtherUnit

# The run compares the data's digest, so the files may move between one resume and the next.
_DataFiles = Annotated[Any, Mark.PATH, Mark.TEXT_OR_LIST, Mark.RESUMABLE]
_Names = Annotated[Any, Mark.TEXT_OR_LIST]
_Mapping = Annotated[Any, Mark.OPEN_MAPPING]
# These are in no option's YAML, since a user's function may have its own default for the name.
_ForAnyData = Annotated[Any, Mark.OPEN_MAPPING]


class DataArguments:
    path: _DataFiles
    val_path: _DataFiles
    test_path: _DataFiles
    labels: _DataFiles
    target: _Names
    drop: _Names
    group: _Names
    time: _Names
    weight: _Names
    categories: _Names
    numbers: _Names
    keep: _Names
    names: _Names
    sheet: _Names
    types: _Mapping
    features: _Mapping
    options: _Mapping
    test_fraction: Annotated[Any, Mark.YIELDS_TO_USERS_CODE]
    train_on_val: _ForAnyData
    split_by: _ForAnyData
    live: _ForAnyData
    scale: _ForAnyData
    steps_per_epoch: _ForAnyData
    augment: _Mapping
    env: Annotated[Any, Mark.NAMES_A_MODULE]


class ModelArguments:
    weights: _Names
    options: _Mapping


class TaskArguments:
    _target_: Annotated[Any, Decides("data_digest")]  # A task can change how targets are read.
    class_weights: _Mapping
    positive: _Names
    loss: _Mapping


class LearnerArguments:
    ratios: _Mapping
    bits: _Mapping


class DecayArguments:
    steps: Annotated[Any, OtherUnit("epochs")]
    boundaries: Annotated[Any, OtherUnit("boundary_epochs")]


class BackendArguments:
    address: Annotated[Any, Mark.TEXT]
