"""What a run leaves in its folder when it ends, besides its checkpoints."""

import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from matplotlib.figure import Figure

from runner.artifacts import adapted
from runner.artifacts.saving import measures, write_folder
from runner.artifacts.tuning import Tuned
from runner.config.settings import DiagnosticsSettings
from runner.core.source import Split, source_extras
from runner.core.status import Stop
from runner.factory.network import float32_model
from runner.run import mistakes, plots
from runner.run.build import Build
from runner.store import journal
from runner.store.folder import MISTAKES, MODEL, PLOTS, SIGNATURE, Folder, is_without_records
from runner.store.result import BaselineVerdict
from runner.tasks.thresholds import deciding_at, threshold_of
from runner.training.adapter import adapter_of
from runner.training.baselines import is_beaten
from runner.utils.files import replacing, write_text
from runner.utils.plots import house_style, render_figure
from runner.utils.spreadsheets import to_csv
from runner.utils.terminal import say, warn


def keep_adapted(folder: Folder, build: Build) -> None:
    """Store the vocabularies and statistics that the run begins with, for every later build."""
    if state := adapted.state_of(build.trainer.engine.model):
        write_text(folder.path / adapted.NAME, json.dumps(state))


@contextmanager
def tune_threshold(folder: Folder, build: Build) -> Iterator[tuple[Build, dict[str, float]]]:
    """The build, deciding by the best threshold for its present weights, and metrics of that."""
    if not ((threshold := threshold_of(build.task)) and threshold.metric):
        yield build, {}
        return
    predictions = build.chief_evaluation().predict("val")
    pairs = ((batch["targets"], outputs) for batch, outputs, _ in predictions)
    tuned = Tuned.of(threshold, build.signature, pairs)
    write_text(folder.path / SIGNATURE, tuned.signature.to_json())
    say(f"Threshold: {tuned}.")
    with deciding_at(build.task, tuned.threshold.value):
        yield replace(build, signature=tuned.signature), tuned.metrics


def save_model(folder: Folder, build: Build) -> dict[str, float]:
    """Write the model's files, and return its sizes as metrics."""
    settings, spec = build.config.settings, build.trainer.source.spec
    model = build.trainer.engine.model
    is_plain = settings.backend.precision == "float32" and build.backend.replicas == 1
    if not (is_plain or build.call):  # Only the script itself can make its model.
        trained, model = model, float32_model(settings, spec)
        adapted.restore(model, adapted.state_of(trained))
        adapted.make_portable(model)
        model.set_weights(trained.get_weights())
    write_folder(model, build.signature, folder.path)
    return measures(model, spec, (folder.path / MODEL).stat().st_size)


def compare_with_baseline(
    folder: Folder, build: Build, best_step: int | None, tested: Mapping[str, float]
) -> tuple[dict[str, float], BaselineVerdict | None]:
    """The baseline's metrics, and how the best weights compare. `tested` are their test scores."""
    source = build.trainer.source
    splits: list[Split] = ["val", "test"] if tested else ["val"]
    try:
        baseline = adapter_of(build.task).make_baseline(source, build.evaluation.batch_size)
        if baseline is None:
            return {}, None
        guessed: dict[str, float] = {}
        for split in splits:
            guessed |= baseline.metrics(split)
    except Exception as error:  # A finished run is worth more than its baseline.
        warn(f"the baseline could not be scored: {type(error).__name__}: {error}")
        return {}, None
    scores = {**journal.at(folder.journal, best_step), **tested, **guessed}
    unbeaten: list[str] = [
        split for split in splits if is_beaten(scores, split, source.size(split)) is False
    ]
    return guessed, BaselineVerdict(name=baseline.name, unbeaten=unbeaten) if guessed else None


def draw_plots(
    folder: Folder, build: Build, settings: DiagnosticsSettings, stop: Stop
) -> dict[str, bytes]:
    """Write the plots, and return them as PNG by name."""
    if not (settings.pictures or settings.histograms):
        return {}
    pngs = {}
    try:
        with house_style():
            for name, figure in _figures(folder, build, settings, stop):
                pngs[name] = render_figure(figure, "png")
    except Exception as error:  # A finished run is worth more than its plots.
        warn(f"some plots could not be drawn: {type(error).__name__}: {error}")
    (folder.path / PLOTS).mkdir(exist_ok=True)
    for name, png in pngs.items():
        with replacing(folder.path / PLOTS / f"{name}.png") as scratch:
            if not is_without_records(name):
                scratch.touch(0o600)
            scratch.write_bytes(png)
    return pngs


def _figures(
    folder: Folder, build: Build, settings: DiagnosticsSettings, stop: Stop
) -> Iterator[tuple[str, Figure]]:
    yield from plots.distributions(folder.histograms.read(up_to=build.step))
    if not settings.pictures:
        return
    yield from plots.curves(journal.curves(journal.read(folder.journal)))
    if stop.status.is_success:
        # Looking at mistakes shapes the next model, so the test split is kept out of it.
        split: Split = "val" if build.trainer.source.size("val") else "train"
        for name, figure in _draw_predictions(folder, build, split).items():
            figure.suptitle(f"{figure.get_suptitle()} ({split} split, best weights)")
            yield name, figure


def _draw_predictions(folder: Folder, build: Build, split: Split) -> dict[str, Figure]:
    """The task's plots and, for a table, its worst rows, which are also written out in full."""
    if not hasattr(build.task, "pictures"):
        return {}
    predict, pictures = build.chief_evaluation().predict, build.task.pictures
    show_rows = source_extras(build.trainer.source).show_rows
    takes_rows = "show_rows" in inspect.signature(pictures).parameters
    figures = dict(pictures(predict(split), **({"show_rows": show_rows} if takes_rows else {})))
    if show_rows and mistakes.can_rank(build.signature):
        rows = mistakes.worst_rows(predict(split), build.signature, show_rows)
        with replacing(folder.path / MISTAKES) as scratch:
            scratch.touch(0o600)
            scratch.write_text(
                to_csv(rows, header=True, verbatim=False), "utf-8", "backslashreplace"
            )
        figures |= {"worst_mistakes": mistakes.draw(rows)} if len(rows) else {}
    return figures
