"""Making a run whose model is the average of some of a sweep's trials.

Nothing is trained, so there is nothing to resume: the folder appears only once it is complete.
TensorFlow is imported late.
"""

import shlex
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from runner.artifacts.formats import export_if_asked, require_exportable
from runner.config.config import Config
from runner.errors import ConfigError
from runner.run.announcements import say_next
from runner.run.context import open_context, path_of
from runner.store.folder import ENSEMBLE, LOG, Folder, SweepFolder, folder_at
from runner.store.home import Home, fresh_id
from runner.store.members import read_members
from runner.store.provenance import observe_provenance
from runner.store.scores import under
from runner.usercode import user_code
from runner.utils.files import PARTIAL, explaining_the_disk
from runner.utils.importing import import_tensorflow
from runner.utils.terminal import counted, number, readable_path, say, say_rows, warn


def make_ensemble(
    sweep: SweepFolder,
    candidates: Sequence[Sequence[Folder]],
    config: Config,
    overrides: Sequence[str],
    rounds: int,
) -> Folder:
    """`config` is the winner's, as the new run is to have it. Its `id` may name an earlier one."""
    settings, source = config.settings, sweep.as_source_of("ensemble")
    config = config.updated({"id": settings.id or fresh_id(), "choices.model": "ensemble"})
    path = path_of(config.settings)
    if (folder := folder_at(path)) and folder.provenance().source != source:
        raise ConfigError(f"{folder.ref} is not an ensemble of {sweep.ref}. Choose another id.")
    Home(Path(settings.home).absolute()).require_writable(settings.name)
    require_exportable(config)
    config.require_secrets()
    with open_context(settings, print_id=True) as context, user_code.importable(sweep.code):
        if folder:
            say("This ensemble has been made before. To choose its members anew, use another id.")
        else:
            _remove_abandoned(path.parent)
            import_tensorflow()
            from runner.ensembles.model import Ensemble

            ensemble = Ensemble.choose(candidates, config, rounds)
            config = config.updated({"pinned.members": len(ensemble.members)})
            provenance, populate = observe_provenance(source), partial(ensemble.write, sweep)
            with (
                explaining_the_disk(),
                Folder.create(path, config, overrides, provenance, populate) as folder,
            ):
                context.capture.move_to(folder.path / LOG)
        context.start_tracking(folder)
        _say_summary(folder, sweep)
    export_if_asked(folder, settings.train)
    return folder


def _remove_abandoned(experiment: Path) -> None:
    """The drafts of ensembles whose process was killed, which can be large."""
    for draft in map(Folder, experiment.glob(f"{PARTIAL}*")):
        if (draft.path / ENSEMBLE).exists() and not draft.is_held:
            shutil.rmtree(draft.path, ignore_errors=True)


def _say_summary(folder: Folder, sweep: SweepFolder) -> None:
    result, members = folder.result(), read_members(folder)

    def beside_winners(split: str) -> str:
        return ", ".join(
            f"{name.partition('/')[2]} {number(value)} "
            f"(winner {number(result.metrics.get(f'winner/{name}'))})"
            for name, value in under(split, result.metrics).items()
        )

    say(
        f"{result.name}/{result.id} averages {counted(len(members), 'trial')} of {sweep.ref}",
        "bold green",
    )
    say_rows(trials=", ".join(f"{member.trial} ({member.weight:.0%})" for member in members))
    has_folds = len({member.config.tree["data"].get("fold") for member in members}) > 1
    how = "out of fold; " if has_folds else ""
    say_rows(val=f"{beside_winners('val')} ({how}optimistic, since it chose the trials)")
    say_rows(test=beside_winners("test") or "there is no test split")
    if (baseline := result.baseline) and (guessed := under("baseline/test", result.metrics)):
        scores = (f"{name.split('/', 2)[2]} {number(value)}" for name, value in guessed.items())
        say_rows(**{"": f"the baseline, {baseline.name}: {', '.join(scores)}"})
        if baseline.unbeaten:
            warn("the ensemble does not beat the baseline by more than chance on test.")
    say_rows(folder=readable_path(folder.path))
    ref = shlex.quote(result.id)
    say_next(folder, [f"predict {ref} INPUT", f"export {ref}"])
