"""What a run says when it starts."""

from runner.config.settings import Settings
from runner.core.source import SPLITS, Source, source_extras
from runner.run.build import Build
from runner.utils.redaction import redact_message
from runner.utils.terminal import format_count, say, say_rows, warn


def say_title(settings: Settings) -> None:
    say("/".join(filter(None, (settings.name, settings.id))), "bold")


def say_header(build: Build) -> None:
    settings, trainer = build.config.settings, build.trainer
    choices, engine = settings.choices, trainer.engine
    parameters = sum(int(weight.shape.num_elements()) for weight in engine.model.weights)
    trained = sum(int(variable.shape.num_elements()) for variable in engine.trainable)
    epochs = format_count(round(build.length / build.steps_per_epoch, 2), "epoch")
    batch, replicas = trainer.hyperparams.batch_size, build.backend.replicas
    if not build.call:
        say_title(settings)
    source = source_extras(trainer.source)
    frozen = f" ({trained:,} trained)" if trained != parameters else ""
    say_rows(model=f"{choices['model']}, {parameters:,} parameters{frozen}")
    _say_lines("start", build.start.notes)
    if build.start.plan:
        _say_lines("learner", [str(choices["learner"]), *build.start.plan["notes"]])
    if settings.distill.teacher:
        say_rows(teacher=redact_message(settings.distill.teacher))
    _say_lines(
        "data", [f"{choices['data']}, {source.sizes_note or _sizes(trainer.source)}", *source.notes]
    )
    for label, lines in build.notes.items():
        _say_lines(label, lines)
    _say_lines("saved as", build.start.storage)
    resuming = f", resuming from step {build.step:,}" if trainer.step else ""
    device = [build.hardware.description]
    if replicas > 1:
        device.append(f"{batch // replicas} examples for each of {replicas} replicas")
    if settings.backend.precision != "float32":
        device.append(settings.backend.precision)
    is_sharded = engine.step_config.batch_shards > 1
    if is_sharded:
        device.append("one for each batch shard")
    if engine.step_config.xla:
        device.append("XLA")
    steps = f"{build.length:,} of {batch} examples ({epochs}){resuming}"
    say_rows(steps=steps, device=", ".join(device))
    if settings.backend.batch_shards is True and not is_sharded and build.hardware.threads > 1:
        warn(
            "backend.batch_shards=true has no effect on this run, whose batches cannot be sharded. "
            "Leave it out. docs/hardware.md lists the conditions."
        )
    for warning in source.warnings:
        warn(warning)


def _sizes(source: Source) -> str:
    return ", ".join(f"{source.size(split):,} {split}" for split in SPLITS)


def _say_lines(label: str, lines: list[str]) -> None:
    for index, line in enumerate(lines):
        say_rows(**{"" if index else label: line})
