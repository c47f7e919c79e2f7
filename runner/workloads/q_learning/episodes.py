"""Playing a Gymnasium environment in a way that can be resumed without pickling it."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from runner.core.source import Array
from runner.errors import ConfigError
from runner.utils.importing import optional
from runner.workloads.images import images


class Player:
    """Plays one environment. An episode can be replayed from its seed and its actions."""

    def __init__(
        self,
        name: str,
        options: dict[str, Any],
        size: Sequence[int] | None,
        frames: int,
        longest: int,
    ) -> None:
        self._gym = gym = optional("gymnasium", "gym")
        try:
            if name == "catch":
                from runner.workloads.q_learning.catch import Catch

                self._env: Any = Catch(**options)
            else:
                self._env = gym.make(name, **options)
        except (gym.error.Error, ModuleNotFoundError) as error:
            raise ConfigError(f"data.env={name} cannot be made: {error}") from error
        if not isinstance(self._env.action_space, gym.spaces.Discrete):
            raise ConfigError(
                f"Q-learning needs discrete actions, and {name} has {self._env.action_space}."
            )
        self.action_count, self._size, self._longest = int(self._env.action_space.n), size, longest
        self._frames: deque[Array] = deque(maxlen=frames)
        self.begin(0)

    @property
    def observation(self) -> Array:
        return np.concatenate(self._frames, axis=-1)

    def begin(self, seed: int) -> None:
        self.actions: list[int] = []
        self.total_reward = 0.0
        first = self._preprocess(self._env.reset(seed=seed)[0])
        self._frames.extend([first] * (self._frames.maxlen or 1))

    def step(self, action: int) -> dict[str, Any]:
        """One transition. At a time limit, `next_inputs` is the episode's last observation."""
        before = self.observation
        outcome = self._env.step(self._env.action_space.start + action)
        observation, reward, terminated, truncated, _ = outcome
        self._frames.append(self._preprocess(observation))
        self.actions.append(action)
        self.total_reward += float(reward)
        return {
            "inputs": before,
            "targets": np.int32(action),
            "rewards": np.float32(reward),
            "next_inputs": self.observation,
            "terminated": np.bool_(terminated),
            "ended": np.bool_(terminated or truncated or len(self.actions) >= self._longest),
        }

    def _preprocess(self, observation: Any) -> Array:
        space = self._env.observation_space
        if not (isinstance(space, self._gym.spaces.Box) and len(space.shape) in (2, 3)):
            return np.array(self._gym.spaces.flatten(space, observation), np.float32)
        if space.dtype != np.uint8:
            return np.atleast_3d(np.array(observation, np.float32))
        if self._size:
            image = Image.fromarray(np.squeeze(observation))
            return images.fit_image(image, (self._size[0], self._size[-1], 1))
        return np.atleast_3d(np.array(observation))
