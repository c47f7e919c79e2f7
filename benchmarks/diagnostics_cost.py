"""What the default diagnostics cost the Fashion-MNIST preset, in steps per second.

    python -m benchmarks.diagnostics_cost [data.path=FOLDER]

The difference is smaller than the drift of most machines from one run to the next. So two runs, one
with the defaults and one with none, take turns in one process, ten steps at a time, for an epoch.
"""

import sys
import time

from runner.config.compose import Composer
from runner.config.config import single_run
from runner.config.settings import DiagnosticsSettings
from runner.core.status import Status, Stop
from runner.run.build import build
from runner.run.default_hooks import DefaultHooks
from runner.training.loop import Scheduled, train

STEPS = 850
TURN = 10


def main() -> None:
    config = single_run(Composer(), ["experiment=fashion_mnist", *sys.argv[1:]])
    sides = {
        "defaults": config.settings.diagnostics.resolve_auto(in_sweep=False),
        "none": DiagnosticsSettings.all_off(),
    }
    end_of_turn = Scheduled(lambda report: Stop("its turn is over", Status.PAUSED), [TURN])
    builds = {name: build(config, is_at_start=True) for name in sides}
    hooks = {
        name: DefaultHooks(builds[name], sides[name]).make_hooks(end_of_turn) for name in sides
    }
    seconds = dict.fromkeys(sides, 0.0)
    for turn in range(1 + STEPS // TURN):
        for name in sorted(sides, reverse=bool(turn % 2)):
            started = time.perf_counter()
            train(builds[name].trainer, builds[name].length, hooks[name])
            seconds[name] += (time.perf_counter() - started) * bool(turn)  # The first one traces.
    print(*(f"{name}: {STEPS / spent:.2f} steps/s" for name, spent in seconds.items()), sep=", ")
    print(f"The defaults cost {1 - seconds['none'] / seconds['defaults']:.1%}.")


if __name__ == "__main__":
    main()
