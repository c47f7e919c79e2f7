"""The user's own hooks, from the `hooks` section."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keras

from runner.config.settings import HookSettings
from runner.config.targets import as_config_error, instantiate, locate
from runner.core.hook import Hook, Report
from runner.core.spec import Spec
from runner.core.state import Stateful
from runner.core.status import Stop
from runner.errors import ConfigError
from runner.store.archive import encode


@dataclass(frozen=True)
class UserHook:
    key: str
    hook: Hook | keras.callbacks.Callback
    every: int | None
    takes_model: bool = False
    folder: Path | None = None
    """None in a replay and on a worker other than the chief, whose files are thrown away."""

    @classmethod
    def build(
        cls, name: str, settings: HookSettings, spec: Spec, model: Callable[[], keras.Model]
    ) -> "UserHook":
        key = f"hooks.{name}"
        needs_model = _needs_model(locate(key, settings.target))
        offered = {"model": model()} if needs_model and "model" not in settings.arguments else {}
        hook = instantiate(key, settings, spec=spec, every=settings.every, **offered)
        if is_factory := _needs_model(hook):  # From Python, such a function comes as a value.
            with as_config_error(f"{key} cannot be built"):
                hook = hook(model=model())
        if not (callable(hook) or isinstance(hook, keras.callbacks.Callback)):
            raise ConfigError(
                f"{key}._target_ returned a {type(hook).__name__}. It must return a hook: "
                "a function or an object that can be called with a report, or a Keras callback."
            )
        if isinstance(hook, Stateful):
            # Now, and not at the first checkpoint, minutes into the run.
            with as_config_error(f"The state of {key} cannot be saved"):
                encode(hook.get_state())
        return cls(
            key, hook, settings.every or getattr(hook, "every", None), is_factory or bool(offered)
        )

    @property
    def is_callback(self) -> bool:
        return isinstance(self.hook, keras.callbacks.Callback)

    @property
    def metrics(self) -> list[str]:
        """The metrics that the hook declares. Any of them may be the objective."""
        declared = getattr(self.hook, "metrics", ())
        # A callback may use that name for something of its own.
        is_listed = isinstance(declared, Iterable)
        return [name for name in declared if isinstance(name, str)] if is_listed else []

    def __call__(self, report: Report) -> Stop | None:
        with nullcontext(str(self.folder)) if self.folder else TemporaryDirectory() as folder:
            report.folder = Path(folder)
            report.folder.mkdir(exist_ok=True)
            answer = self.hook(report)
        if not isinstance(answer, Stop | None):
            raise ConfigError(
                f"{self.key} returned {answer!r}. A hook returns None, or trialrun.Stop(reason)."
            )
        report.metrics = {name: float(value) for name, value in report.metrics.items()}
        return answer


def _needs_model(function: Any) -> bool:
    with suppress(KeyError, TypeError, ValueError):  # It has no such parameter, or no signature.
        return inspect.signature(function).parameters["model"].default is inspect.Parameter.empty
    return False
