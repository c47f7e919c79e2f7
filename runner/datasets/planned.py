"""What the sources over a user's data share: they follow a plan, which the model may change."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from runner.config.settings import Switch
from runner.core.source import Array, Context, ModelNeeds, Source, SourceExtras
from runner.core.spec import Spec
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


class Planned(SourceExtras):
    spec: Spec
    replanned: Callable[[ModelNeeds], Any]

    def for_model(self, needs: ModelNeeds) -> Source:
        source: Source = self.replanned(needs)
        return source


Kind = TypeVar("Kind", bound=Planned)


def planned(
    new_source: Callable[[Spec, InputPlan, TargetPlan], Kind],
    plan_inputs: Callable[[ModelNeeds], InputPlan],
    first_targets: TargetPlan,
    train: Array,
    context: Context,
    options: Options,
) -> Kind:
    """`train` are the rows of the targets from which the spec is learned."""

    def under(needs: ModelNeeds, first_spec: Spec | None) -> Kind:
        is_given = needs.is_compiled and context.wanted is None and not context.spec
        targets = first_targets.for_compiled_model() if is_given else first_targets
        inputs = plan_inputs(needs)
        source = new_source(inputs.applied_to(targets.spec(train), targets.fields), inputs, targets)
        source.first_spec = first_spec or source.spec
        source.encoding = inputs.encoding | dict(options.encoding)
        source.notes = [*targets.notes, *inputs.notes, *options.notes, *source.notes]
        source.warnings = [*options.warnings, *source.warnings]
        source.pins = dict(options.pins) | needs_as_pins(needs) or None
        source.replanned = for_model
        return source

    def for_model(needs: ModelNeeds) -> Kind:
        if options.hint and len(needs.inputs) > len(first.spec.input_fields):
            raise ConfigError(
                f"The model takes {len(needs.inputs)} inputs, and the data has "
                f"{len(first.spec.input_fields)}. {options.hint}"
            )
        if first_targets.problem and not needs.is_compiled:
            problem = first_targets.problem
            raise type(problem)(" ".join(filter(None, (str(problem), options.hint))))
        return under(needs, first.spec)

    first = under(ModelNeeds(), None)
    pinned = pinned_needs(context)
    return under(pinned, first.spec) if pinned else first
