"""A small game on pixels: move a paddle under a falling ball."""

from typing import Any

import gymnasium
import numpy as np

from runner.core.source import Array

_PADDLE_REACH = 1


class Catch(gymnasium.Env[Array, np.int64]):
    """The actions are left, stay and right. A catch is worth 1, and a miss -1."""

    def __init__(self, size: int = 12) -> None:
        self._size = size
        self.observation_space = gymnasium.spaces.Box(0, 255, (size, size, 1), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(3)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._height, self._ball = 0, int(self.np_random.integers(self._size))
        self._paddle = int(self.np_random.integers(_PADDLE_REACH, self._size - _PADDLE_REACH))
        return self._screen(), {}

    def step(self, action: np.int64) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        moved = self._paddle + int(action) - 1
        self._paddle = min(max(moved, _PADDLE_REACH), self._size - 1 - _PADDLE_REACH)
        self._height += 1
        has_landed = self._height == self._size - 1
        reward = 0.0
        if has_landed:
            reward = 1.0 if abs(self._ball - self._paddle) <= _PADDLE_REACH else -1.0
        return self._screen(), reward, has_landed, False, {}

    def _screen(self) -> Array:
        screen = np.zeros((self._size, self._size, 1), np.uint8)
        screen[-1, self._paddle - _PADDLE_REACH : self._paddle + _PADDLE_REACH + 1] = 255
        screen[self._height, self._ball] = 255
        return screen
