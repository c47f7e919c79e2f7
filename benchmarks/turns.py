"""Running several sides in turns, so that a machine's drift falls on all alike."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple


class Outcome(NamedTuple):
    figure: float
    loss: float
    """On the validation split, so that no speed is bought with accuracy."""


Side = Callable[[], Outcome]


def output_of(command: Sequence[object], **options: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)  # type: ignore[call-overload]
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
    return str(done.stdout)


def one_round(sides: Mapping[str, Side]) -> dict[str, Outcome]:
    outcomes = {}
    for name, side in sides.items():
        outcomes[name] = side()
        print(f"  {name}: {outcomes[name].figure:,.1f}", file=sys.stderr)
    return outcomes


def report(title: str, rounds: Sequence[Mapping[str, Outcome]], *, is_time: bool) -> None:
    """The first side is ours. A side may be missing from the later rounds."""
    print(f"{title}\n  {'':<64}{'median':>10}{'rounds':>8}{'our speed':>11}{'val/loss':>10}")
    ours = None
    for name in rounds[0]:
        outcomes = [each[name] for each in rounds if name in each]
        figure, loss = map(statistics.median, zip(*outcomes, strict=True))
        ours = ours or figure
        ratio = figure / ours if is_time else ours / figure
        print(
            f"  {name:<64}{figure:>10,.1f}{len(outcomes):>8}{ratio:>10.2f}x{loss:>10.4f}",
            flush=True,
        )
