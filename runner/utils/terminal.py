"""What the user sees. Results go to stdout, messages to stderr, and libraries' noise to a log."""

import errno
import logging
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

from runner.utils.redaction import redact_message

_STDOUT, _STDERR = 1, 2
_LARGEST_IN_FULL = 1e15
# Control characters, the marks that reverse text, and a file name's bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with each character that a terminal would obey spelt out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class _Screen:
    """A text stream whose reader may leave, as `head` or a dropped SSH connection does.

    From then on all that is written to it is thrown away, so that training goes on.
    """

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with _unless_unread(self._stream):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with _unless_unread(self._stream):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _unless_unread(stream: IO[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO, errno.ECONNRESET):
            raise
        discard_output(stream)


def discard_output(stream: IO[str]) -> None:
    """Otherwise Python fails to flush it at exit, and changes the exit code."""
    if (descriptor := _descriptor(stream)) is not None:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)


class _Console(Console):
    """A console that shows text as it is: nothing in it is markup, or a command to the terminal."""

    def __init__(self, **options: Any) -> None:
        # A notebook gets plain lines. Rich would make each a block of HTML, and Jupyter's kernel
        # asks for colours, which Rich takes for a terminal that can redraw a progress bar.
        if "ipykernel" in sys.modules:
            options |= {"force_jupyter": False, "force_terminal": False}
        super().__init__(highlight=False, markup=False, emoji=False, **options)

    def on_broken_pipe(self) -> None:
        """Rich would exit. Whether that is right is for the caller to decide."""
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=printable(segment.text))


console: Console = _Console(stderr=True)
results: Console = _Console()
_logger = logging.getLogger("trialrun")
_logger.setLevel(logging.INFO)
_logger.propagate = False
_logger.addHandler(logging.NullHandler())
_warning_listeners: list[Callable[[str], None]] = []


def say(message: str, style: str = "") -> None:
    """Tell the user, and the log."""
    _logger.info(message := printable(redact_message(message)))
    if console.quiet:
        return
    # A closed terminal or a full disk must not end a run that could still save itself.
    with suppress(OSError), _unless_unread(console.file):
        console.print(Text(message, style), soft_wrap=True)


def warn(message: str) -> None:
    say(f"Warning: {message}", "yellow")
    for listener in _warning_listeners:
        listener(redact_message(message))


@contextmanager
def forwarding_warnings(listener: Callable[[str], None]) -> Iterator[None]:
    """Also pass each warning to `listener`. It is for a worker, which has no screen."""
    _warning_listeners.append(listener)
    try:
        yield
    finally:
        _warning_listeners.remove(listener)


def log(message: str) -> None:
    _logger.info(printable(redact_message(message)))


def print_result(text: str = "") -> None:
    """Print to stdout some text that may hold names from the user's data."""
    print(printable(text))


def show(renderable: RenderableType, on: Console = console) -> None:
    """Print a table. Only a terminal has a width to squeeze it into."""
    if on.is_terminal:
        on.print(renderable)
    else:
        wide = _Console(file=on.file, width=1000)
        with wide.capture() as capture:
            wide.print(renderable)
        print(*(line.rstrip() for line in capture.get().splitlines()), sep="\n", file=on.file)


def duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {whole_seconds} s" if minutes else f"{seconds:.1f} s"


def number(value: float | None, digits: int = 4, sign: str = "") -> str:
    """A score to some significant digits, or whole if it is large. `sign="+"` is for a change."""
    if value is None:
        return "-"
    rounded = abs(float(f"{value:.{digits}g}"))
    is_large = 10 ** (digits - 1) <= rounded < _LARGEST_IN_FULL
    return f"{value:{sign},.0f}" if is_large else f"{value:{sign}.{digits}g}"


def format_count(count: float, noun: str) -> str:
    return f"{count:,.12g} {noun}{'' if count == 1 else 's'}"


def readable_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


class _LogHandler(logging.Handler):
    def __init__(self, capture: "Capture") -> None:
        super().__init__()
        self._capture = capture
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            self._capture.file.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))


class Capture:
    """Where noise goes: a scratch file at first, since a refused run must leave no folder."""

    def __init__(self, stack: ExitStack, *, quiet: bool) -> None:
        self._stack = stack
        self._quiet = quiet
        self._path: Path | None = None
        self.stdout = sys.stdout
        self.file: IO[bytes] = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._redirect()

    def move_to(self, path: Path) -> None:
        if path.exists() and not os.access(path, os.R_OK | os.W_OK):  # A colleague's.
            path.rename(path.with_stem(f"{path.stem}-until-{time.strftime('%Y%m%d-%H%M%S')}"))
        path.touch(0o600)  # It can quote the data.
        earlier, self.file = self.file, self._stack.enter_context(path.open("ab", buffering=0))
        self._path = path
        self._stack.callback(self.scrub)
        earlier.seek(0)
        shutil.copyfileobj(earlier, self.file)
        self._redirect()

    def scrub(self) -> None:
        """Take any secret out of the log. Noise reaches it without passing through Python."""
        if self._path is None:
            return
        with suppress(OSError):
            text = self._path.read_text("utf-8", errors="replace")
            if (clean := redact_message(text)) != text:
                self._path.write_text(clean, "utf-8")

    def announce(self, result: str) -> None:
        with _unless_unread(self.stdout):
            print(result, file=self.stdout, flush=True)

    @contextmanager
    def passing_prints(self) -> Iterator[None]:
        """Let a script write to the real stdout and stderr. Native noise stays in the log."""
        stdout: Any = _Screen(self.stdout)
        with redirect_stdout(stdout), redirect_stderr(console.file):
            try:
                yield
            finally:
                stdout.flush()

    def _redirect(self) -> None:
        # TensorFlow's C++ writes straight to the descriptor, past `sys.stderr` and `logging`.
        if self._quiet:
            os.dup2(self.file.fileno(), _STDERR)


@contextmanager
def capture_noise(*, quiet: bool = True) -> Iterator[Capture]:
    """Send stderr to a log, while `console` and the user's prints still reach the screen."""
    with ExitStack() as stack:
        screen: Any = _Screen(
            stack.enter_context(
                open(os.dup(_STDERR), "w", 1, sys.stderr.encoding, "backslashreplace")
            )
        )
        stack.callback(screen.flush)
        stack.callback(os.dup2, screen.fileno(), _STDERR)
        capture = Capture(stack, quiet=quiet)
        handler = _LogHandler(capture)
        _logger.addHandler(handler)
        stack.callback(_logger.removeHandler, handler)
        if quiet and _descriptor(sys.stderr) == _STDERR:
            console.file = screen
            stack.callback(setattr, console, "file", None)
            stack.enter_context(redirect_stdout(screen))
        elif _descriptor(sys.stderr) == _STDERR:
            streams: Any = _Screen(sys.stdout), _Screen(sys.stderr)
            stack.enter_context(redirect_stdout(streams[0]))
            stack.enter_context(redirect_stderr(streams[1]))
            stack.callback(streams[0].flush)
        yield capture


def _descriptor(stream: Any) -> int | None:
    try:
        return int(stream.fileno())
    except (OSError, AttributeError):  # A notebook's stream has none.
        return None


@contextmanager
def capture_everything(path: Path) -> Iterator[None]:
    """For a worker, which has no screen: its messages, prints and noise all go to the log."""
    console.quiet = True
    with capture_noise() as capture, redirect_stdout(sys.stderr):
        capture.move_to(path)
        earlier = os.dup(_STDOUT)
        os.dup2(capture.file.fileno(), _STDOUT)  # For the programs that a script starts.
        try:
            yield
        finally:  # Or an unfinished line would turn up in the next trial's log.
            with suppress(OSError):
                sys.stderr.flush()
            os.dup2(earlier, _STDOUT)
            os.close(earlier)


def say_rows(**rows: str) -> None:
    for label, text in rows.items():
        say(f"  {label:<9} {text}")
