"""What the sources over a user's data share: they follow a plan, which the model may change."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

from runner.config.settings import Switch
from runner.core.source import Array, Context, ModelNeeds, Source, SourceExtras, Split
from runner.core.spec import Spec
from runner.datasets.arrays import Batching
from runner.datasets.input_plan import InputPlan, needs_as_pins, pinned_needs
from runner.datasets.target_plan import TargetPlan
from runner.errors import ConfigError


@dataclass(frozen=True)
class Options:
    scale: Switch = "auto"
    classes: Sequence[str] = ()
    standardize: bool = False
    batch_size: int | None = None
    """The size of the batches that the data came in, if training is to keep it."""
    encoding: Mapping[str, Any] = field(default_factory=dict)
    pins: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    hint: str | None = None
    """How the data may have been misread, should the model take more inputs than it has."""
    may_be_batches: bool = False
    """Whether what were taken for examples may be batches, which only the model can tell."""
    has_scipy: bool = False
    has_uneven_parts: bool = False
    batchings: Mapping[Split, Batching] = field(default_factory=dict)
    """For a call of `fit`, how each split of arrays is batched."""
    epoch: int | None = None
    """For a call of `fit`, the steps in an epoch, if it is not one pass."""
    is_fit: bool = False
    """Whether it is the data of a call of `fit`: targets stay as they are, and only a sample of a
    pipeline is read beforehand."""
    reopen: Callable[[Context], "Planned"] | None = None
    """Opens the same data under other pins."""


class Planned(SourceExtras):
    """A source over a user's data, whose inputs and targets are converted as the model needs."""

    spec: Spec
    builder: "SourceBuilder[Any]"

    def for_model(self, needs: ModelNeeds) -> Source:
        return cast(Source, self.builder.build_for_model(needs))


Kind = TypeVar("Kind", bound=Planned)


@dataclass
class SourceBuilder(Generic[Kind]):
    """Makes the same data into a source for any model."""

    new_source: Callable[[Spec, InputPlan, TargetPlan], Kind]
    plan_inputs: Callable[[ModelNeeds], InputPlan]
    targets: TargetPlan
    train: Array
    """The rows of the targets from which the spec is learned."""
    context: Context
    options: Options

    @cached_property
    def first_spec(self) -> Spec:
        """The spec before any model is known, which is the one that a model's function gets."""
        return self._spec(self.plan_inputs(ModelNeeds()), self.targets)

    def build(self) -> Kind:
        """For the model that the run began with, if it has begun."""
        return self._build(pinned_needs(self.context) or ModelNeeds())

    def build_for_model(self, needs: ModelNeeds) -> Planned:
        if (pins := self._pins_for(needs)) and self.options.reopen:
            context = replace(self.context, pinned={**self.context.pinned, **pins})
            return self.options.reopen(context).builder.build_for_model(needs)
        hint, found = self.options.hint, len(self.first_spec.input_fields)
        if hint and len(needs.inputs) > found:
            raise ConfigError(
                f"The model takes {len(needs.inputs)} inputs, and the data has {found}. {hint}"
            )
        if (problem := self.targets.problem) and not (needs.is_compiled or self.options.is_fit):
            raise type(problem)(f"{problem} {hint}" if hint else str(problem))
        return self._build(needs)

    def _pins_for(self, needs: ModelNeeds) -> dict[str, Any]:
        """What the model changes about how the data is read, unless the run has begun."""
        is_scored = needs.is_scored and (
            needs.tests_as_it_trains or not self.options.has_uneven_parts
        )
        pins: dict[str, Any] = {} if is_scored else {"may_draw": []}
        if self.options.may_be_batches and needs.is_compiled and needs.inputs:
            shape, declared = self.first_spec.input_shape, needs.inputs[0].shape
            sizes = zip(declared, shape[1:], strict=False)
            if len(shape) == len(declared) + 1 and all(a in (None, b) for a, b in sizes):
                pins["batched"] = True
        if needs.is_stateful:
            pins["state_rows"] = needs.state_rows
        # A `keras.Input` converts a sparse matrix as it needs. A subclassed model sees it as it is.
        is_new = "model" not in self.context.pinned
        if self.options.has_scipy and needs.is_compiled and not needs.inputs and is_new:
            pins["sparse"] = True
        return {name: pin for name, pin in pins.items() if name not in self.context.pinned}

    def _build(self, needs: ModelNeeds) -> Kind:
        context, options, inputs = self.context, self.options, self.plan_inputs(needs)
        are_left_as_given = needs.is_compiled and context.wanted is None and not context.spec
        targets = self.targets
        if are_left_as_given or options.is_fit:
            targets = targets.for_compiled_model(numbers_names=not options.is_fit)
        source = self.new_source(self._spec(inputs, targets), inputs, targets)
        source.builder, source.first_spec = self, self.first_spec
        source.encoding = inputs.encoding | dict(options.encoding)
        if "state_rows" in options.pins:
            source.encoding["state_rows"] = source.batch_size
        source.notes = [*targets.notes, *inputs.notes, *options.notes, *source.notes]
        source.warnings = [*options.warnings, *source.warnings]
        undrawn = {"val", "test"} - set(options.pins.get("may_draw", ("val", "test")))
        if not options.is_fit:
            source.used = {f"data.{split}_fraction": 0 for split in sorted(undrawn)}
        source.pins = dict(options.pins) | needs_as_pins(needs) or None
        return source

    def _spec(self, inputs: InputPlan, targets: TargetPlan) -> Spec:
        return inputs.applied_to(targets.spec(self.train), targets.fields)
