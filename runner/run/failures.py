"""Recording in a folder the exception that ended its run."""

import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from runner.core.signals import interruption
from runner.core.status import EXIT_FAILED, Status, Stop
from runner.errors import ReasonCode, TrialrunError
from runner.store.folder import Folder
from runner.utils.files import explaining_the_disk, is_disk_full
from runner.utils.redaction import redact_message
from runner.utils.terminal import log


@contextmanager
def recording_failure(folder: Folder) -> Iterator[None]:
    whole = folder.sweep or folder
    try:
        with explaining_the_disk(
            f"Its checkpoints are intact: free some space, and resume {whole.path}"
        ):
            yield
    except BaseException as error:
        stop = _stop_for(error)
        log(traceback.format_exc())
        with suppress(OSError):  # Unable to say more, the folder still reads as interrupted.
            folder.end(replace(stop, reason=redact_message(stop.reason)))
        # Otherwise `sys.exit(0)` in a user's code would pass for success.
        if isinstance(error, SystemExit):
            raise RuntimeError(stop.reason) from error
        raise


def _stop_for(error: BaseException) -> Stop:
    if isinstance(error, KeyboardInterrupt):
        return interruption(signal.SIGINT)
    if isinstance(error, TrialrunError):
        code = ReasonCode.DISK_FULL if is_disk_full(error) else None
        return Stop(str(error), Status.FAILED, error.exit_code, error.reason_code or code)
    if isinstance(error, SystemExit):
        return Stop(
            f"the run's own code called sys.exit({error.code!r})", Status.FAILED, EXIT_FAILED
        )
    summary = " ".join(f"{type(error).__name__}: {error}".split())
    return Stop(summary[:500], Status.FAILED, EXIT_FAILED)
