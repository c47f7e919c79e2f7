"""Turning an exception into a message and the exit code that the contract gives it."""

import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from runner.errors import TrialrunError
from runner.utils.files import explaining_the_disk
from runner.utils.terminal import discard_output, say


@contextmanager
def exiting() -> Iterator[None]:
    try:
        with explaining_the_disk():
            yield
    except TrialrunError as error:
        say(f"Error: {error}", "red")
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # Whoever read the output, such as `head`, has had enough.
        discard_output(sys.stdout)
        sys.exit(128 + signal.SIGPIPE)
    except Exception:
        say(traceback.format_exc().rstrip())
        sys.exit(TrialrunError.exit_code)
