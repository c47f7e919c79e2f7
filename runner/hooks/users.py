"""The user's own hooks, from the `hooks` section."""

from collections.abc import Iterable
from dataclasses import dataclass

import keras

from runner.config.settings import HookSettings
from runner.config.targets import as_config_error, instantiate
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

    @classmethod
    def build(cls, name: str, settings: HookSettings, spec: Spec) -> "UserHook":
        key = f"hooks.{name}"
        hook = instantiate(key, settings, spec=spec, every=settings.every)
        if not (callable(hook) or isinstance(hook, keras.callbacks.Callback)):
            raise ConfigError(
                f"{key}._target_ returned a {type(hook).__name__}. It must return a hook: "
                "a function or an object that can be called with a report, or a Keras callback."
            )
        if isinstance(hook, Stateful):
            # Now, and not at the first checkpoint, minutes into the run.
            with as_config_error(f"The state of {key} cannot be saved"):
                encode(hook.get_state())
        return cls(key, hook, settings.every or getattr(hook, "every", None))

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
        answer = self.hook(report)
        if not isinstance(answer, Stop | None):
            raise ConfigError(
                f"{self.key} returned {answer!r}. A hook returns None, or trialrun.Stop(reason)."
            )
        report.metrics = {name: float(value) for name, value in report.metrics.items()}
        return answer
