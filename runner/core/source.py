"""What the runner asks of a data set, what it tells one, and what one may offer besides."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol, TypeVar, cast, runtime_checkable

from numpy.typing import NDArray

from runner.core.spec import Field, Spec, TargetKind

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
Array = NDArray[Any]
Batch = dict[str, Array]
"""Arrays by key, as `core.batch` lays them out, and `index`: each example's row in the data set."""
Augment = Callable[[dict[str, Any], Any], dict[str, Any]]
"""Changes a training batch of tensors in the graph, by a seed for TensorFlow's stateless ops."""
Network = Callable[[Any], Any]
"""A model as a function from a batch of inputs to its outputs."""
ShowRows = Callable[[Array], list[dict[str, str]]]
"""For each `index`, named cells by which a person can find that example in their file."""

Part = TypeVar("Part")


class Stream(Protocol):
    def take(self, count: int) -> Batch:
        """The next `count` full batches, stacked along a new first axis.

        If the source `has_varying_shapes`, each key has a list of `count` arrays instead.
        """


@runtime_checkable
class Source(Protocol):
    spec: Spec
    digest: str
    """Changes whenever the examples do."""

    def size(self, split: Split) -> int: ...

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        """Training batches from `step` on. Which examples a step gets depends only on the seed."""

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        """Every example of a split once, in a fixed order. The last batch may be short."""


@dataclass(frozen=True)
class ModelNeeds:
    """What a source is told about the model, once that has been built."""

    is_compiled: bool = False
    """Whether it has a loss or a step of its own, and so expects the data as `fit` gives it."""
    raw_inputs: frozenset[str] = frozenset()
    """The keys of the inputs that first reach an `Embedding` or a `Rescaling`."""
    inputs: tuple[Field, ...] = ()
    """The model's `keras.Input`s. A subclassed model has none."""
    is_scored: bool = True
    """False for a model with its own `train_step` and no way to test, such as most GANs."""
    tests_as_it_trains: bool = True
    """False if `train_step` is its own and `test_step` is Keras's, which needs even parts."""
    has_own_step: bool = False
    """Whether it has its own `train_step`, which gets nothing but inputs, targets and weights."""
    is_stateful: bool = False
    """Whether it has a stateful RNN, so that each batch must continue the one before."""
    state_rows: int | None = None
    """The batch size of that RNN, if it is built."""


class SourceExtras:
    """The optional parts of a source, with harmless defaults.

    Subclass it to override some, or just define them on your class.
    """

    encoding: dict[str, Any] | None = None
    """How raw input becomes `inputs`, as `serving.inputs` reads it."""
    augment: Augment | None = None
    show_rows: ShowRows | None = None
    notes: Sequence[str] = ()
    """Lines for the run's header."""
    warnings: Sequence[str] = ()
    sizes_note: str | None = None
    """Replaces the header's counts of examples, if `size` counts something else."""
    blocks: Array | None = None
    """For each `index`, its group or its time, if examples that share one are not independent."""
    unknown_targets: int = 0
    """How many examples to score were left out, because the model has no output for their class."""
    pins: dict[str, Any] | None = None
    """What the source decided when the run began. A resume passes it back as `Context.pinned`."""
    used: Mapping[str, Any] = {}
    """The settings whose defaults it did not follow, with the values that it used instead."""
    act_every: int | None = None
    """The number of steps between calls of `act`."""
    has_varying_shapes: bool = False
    """Whether training batches differ in shape, so that `Stream.take` gives lists of arrays."""
    only_rows_vary: bool = False
    """Whether such batches differ in nothing but their number of examples."""
    short_every: int | None = None
    """If set, the last of each so many batches is short, and must be taken on its own."""
    batch_size: int | None = None
    """The size of the source's own batches, which then replaces `train.batch_size`."""
    default_batch_size: int | None = None
    """A batch size that suits the data, for a run that does not set `train.batch_size`."""
    inexact: Sequence[str] = ()
    """The reasons why a resumed run would not get the same batches as an unbroken one."""
    first_spec: Spec | None = None
    """The spec as it was before `for_model`, which is the one that a model's function gets."""

    @property
    def split_codes(self) -> Array | None:
        """For each example, the index of its split in `SPLITS`. A run stores them."""
        return None

    def for_model(self, needs: ModelNeeds) -> Source:
        """The source with its examples as this model needs them. A later call replaces this one."""
        return cast(Source, self)

    def set_step(self, step: int) -> None:
        """Told how far training has come, for validation data that is drawn afresh each epoch."""

    def steps_per_epoch(self, batch_size: int) -> int:
        return steps_per_epoch(cast(Source, self).size("train"), batch_size)

    def follow(self, trained: Network, evaluated: Network) -> None:
        """Receive the model, with its training weights and with its evaluated weights."""

    def act(self, step: int) -> dict[str, float]:
        """Gather new examples with the model, and return any metrics."""
        return {}


class _SourceWithDefaults:
    """A source's own attributes, and the defaults of `SourceExtras` for those that it lacks."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._source, name, None)
        if name == "steps_per_epoch" and isinstance(found, int):
            return lambda batch_size: found
        if found is not None:
            return found
        default = getattr(SourceExtras, name)
        if isinstance(default, property):
            return None
        return partial(default, self._source) if callable(default) else default


def source_extras(source: Source) -> SourceExtras:
    return (
        source
        if isinstance(source, SourceExtras)
        else cast(SourceExtras, _SourceWithDefaults(source))
    )


def steps_per_epoch(examples: int, batch_size: int) -> int:
    """An epoch shows every example, so its last batch is topped up from its first."""
    return -(-examples // batch_size)


@dataclass(frozen=True)
class Context:
    wanted: TargetKind | None = None
    """The kind of target that the chosen task needs. None leaves it to the data."""
    seed: int = 0
    batch_size: int = 1
    pinned: Mapping[str, Any] = field(default_factory=dict)
    """The source's own `pins`, if the run has begun."""
    split_codes: Array | None = field(default=None, repr=False, compare=False)
    """The source's own `split_codes`, if the run has begun."""
    spec: Spec | None = None
    encoding: dict[str, Any] = field(default_factory=dict)
    """It and `spec` come from a trained model, when the data is opened only to score that model."""
    table_format: Mapping[str, Any] = field(default_factory=dict)
    """What the user states of the files to score, such as their `decimal` mark."""
    steps: int | None = None
    """`train.steps`, if that is how the run's length is given."""
    is_batch_size_given: bool = False
    """Whether the user chose `train.batch_size`, rather than leaving its default."""
    is_test_asked: bool = False
    """Likewise for `data.test_fraction`."""
    embeds_columns: bool = False
    """Whether the model takes a table as `serving.embedded` describes it, and not one-hot."""

    def parts(self, parts: Mapping[Split, Part]) -> dict[Split, Part]:
        return {"test": parts["train"]} if self.spec else dict(parts)
