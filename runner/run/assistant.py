"""The side of a `Session` that a worker other than the chief takes part in."""

from runner.config.config import Config
from runner.config.settings import DiagnosticsSettings
from runner.hooks.agreement import agreed
from runner.record.archive import decode
from runner.run.build import ready
from runner.run.measuring import Measuring
from runner.signals import Signals
from runner.status import Status, Stop
from runner.training.loop import Scheduled, train


def train_along(config: Config) -> Stop:
    is_at_start = config.settings.pinned.steps_per_epoch is None
    with ready(config, is_at_start=is_at_start) as built, Signals() as signals:
        team, measuring = built.backend.team, Measuring(built, DiagnosticsSettings.all_off())
        start = decode(team.first(b""), "the chief's state")
        measuring.state.set_state(start)
        stop = Stop("there was nothing left to train", Status.FINISHED)
        if not start["is_over"]:
            stopping = Scheduled(agreed(lambda report: signals.stop, team), always=True)
            stop = train(built.trainer, built.length, measuring.followed_by(stopping))
        team.barrier()  # The chief has saved. Leaving earlier would look like a death.
    return stop
