"""Where a build gets its hardware, its data and its model, which a worker or a script may have."""

from typing import Any

import keras

from runner.backends.backend import Backend
from runner.config.config import Config
from runner.config.settings import Settings
from runner.core.source import Array, Source, source_extras
from runner.factory.network import make_model_and_source
from runner.factory.parts import context_of, open_source
from runner.run.hardware import Hardware


class BuildCache:
    """A cache that keeps nothing, for a run on its own. A sweep's worker has one that does."""

    def claim_hardware(self, settings: Settings) -> Hardware:
        return Hardware.claim(settings)

    def open_data(
        self, settings: Settings, pins: dict[str, Any] | None, split_codes: Array | None
    ) -> Source:
        return open_source(settings.data, context_of(settings, pins, split_codes))

    def make_model(
        self, settings: Settings, backend: Backend, source: Source
    ) -> tuple[keras.Model, Source]:
        """The model, and the source that `open_data` last gave as that model needs it."""
        return make_model_and_source(settings, backend, source, source_extras(source).for_model)

    def stock_key(self, config: Config) -> str | None:
        """What decides the graphs of the model last made, if no code of the user's has a say."""
        return None
