"""What a run leaves in its folder when it ends, besides its checkpoints."""

import hashlib
import json
from collections.abc import Iterator

from matplotlib.figure import Figure

from runner.artifacts import adapted
from runner.artifacts.saving import measures, write_folder
from runner.config.settings import DiagnosticsSettings
from runner.core.source import Split
from runner.core.status import Stop
from runner.factory.network import float32_model
from runner.nn.variables import values_of
from runner.run import plots
from runner.run.build import Build
from runner.store import journal
from runner.store.folder import MODEL, PLOTS, Folder
from runner.utils.files import replacing, write_text
from runner.utils.plots import house_style, rendered
from runner.utils.terminal import warn


def weights_digest(build: Build) -> str:
    digest = hashlib.sha256()
    for values in values_of(build.trainer.engine.model.weights):
        digest.update(values.tobytes())
    return digest.hexdigest()


def keep_adapted(folder: Folder, build: Build) -> None:
    """Store the vocabularies and statistics that the run begins with, for every later build."""
    if build.trainer.step or build.config.settings.pinned.rules == 1:
        return
    if state := adapted.state_of(build.trainer.engine.model):
        write_text(folder.path / adapted.NAME, json.dumps(state))


def save_model(folder: Folder, build: Build) -> dict[str, float]:
    """Write the model's files, and return its sizes as metrics."""
    settings, spec = build.config.settings, build.trainer.source.spec
    model = build.trainer.engine.model
    if settings.backend.precision != "float32" or build.backend.replicas > 1:
        trained, model = model, float32_model(settings, spec)
        adapted.restore(model, adapted.state_of(trained))
        adapted.make_portable(model)
        model.set_weights(trained.get_weights())
    write_folder(model, build.signature, folder.path)
    return measures(model, spec, (folder.path / MODEL).stat().st_size)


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
                pngs[name] = rendered(figure, "png")
    except Exception as error:  # A finished run is worth more than its plots.
        warn(f"some plots could not be drawn: {type(error).__name__}: {error}")
    (folder.path / PLOTS).mkdir(exist_ok=True)
    for name, png in pngs.items():
        with replacing(folder.path / PLOTS / f"{name}.png") as scratch:
            scratch.write_bytes(png)
    return pngs


def _figures(
    folder: Folder, build: Build, settings: DiagnosticsSettings, stop: Stop
) -> Iterator[tuple[str, Figure]]:
    yield from plots.distributions(folder.histograms.read(up_to=build.trainer.step))
    if not settings.pictures:
        return
    yield from plots.curves(journal.curves(journal.read(folder.journal)))
    if stop.status.is_success and hasattr(build.task, "pictures"):
        source = build.trainer.source
        # Looking at mistakes shapes the next model, so the test split is kept out of it.
        split: Split = "val" if source.size("val") else "train"
        for name, figure in build.task.pictures(build.chief_evaluation().predict(split)).items():
            figure.suptitle(f"{figure.get_suptitle()} ({split} split, best weights)")
            yield name, figure
