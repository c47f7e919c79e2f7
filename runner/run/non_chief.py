"""The side of a `Session` that a worker other than the chief takes part in."""

import os
import pickle
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from runner.backends.cluster import membership
from runner.config.config import Config
from runner.config.settings import DiagnosticsSettings
from runner.core.signals import Signals
from runner.core.status import EXIT_FAILED, Status, Stop
from runner.hooks.stopping import share_stop
from runner.run.build import ready
from runner.run.default_hooks import DefaultHooks
from runner.store.archive import decode
from runner.training.loop import Scheduled, train
from runner.usercode import from_python, user_code
from runner.utils.exits import exiting
from runner.utils.terminal import say


def run_non_chief(config: Config, code: Path | None, passed: bytes = b"") -> Stop:
    """Train in step with the chief, from the state that it sends."""
    is_at_start = config.settings.pinned.steps_per_epoch is None
    with ExitStack() as stack:
        stack.enter_context(user_code.importable(code))
        from_python.receive(passed)
        built = stack.enter_context(ready(config, is_at_start=is_at_start))
        signals = stack.enter_context(Signals())
        collective = built.backend.collective
        default_hooks = DefaultHooks(built, DiagnosticsSettings.all_off())
        start = decode(collective.broadcast(b""), "the chief's state")
        default_hooks.state.set_state(start)
        stop = Stop("there was nothing left to train", Status.FINISHED)
        if not start["is_over"]:
            stopping = Scheduled(share_stop(lambda report: signals.stop, collective), always=True)
            stop = train(built.trainer, built.length, default_hooks.make_hooks(stopping))
        collective.barrier()  # The chief has saved. Leaving earlier would look like a crash.
    say(f"Worker {membership().rank}: {stop.status.replace('_', ' ')}, {stop.reason}.")
    return stop


def main() -> None:
    """A local worker's process."""

    def die_with_chief() -> None:
        sys.stdin.read()
        os._exit(EXIT_FAILED)

    tree, code, sys.path[:], passed = pickle.load(sys.stdin.buffer)
    threading.Thread(target=die_with_chief, daemon=True).start()
    with exiting():
        sys.exit(run_non_chief(Config(tree), code, passed).exit_code)
