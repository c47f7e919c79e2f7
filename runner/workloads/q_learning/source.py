import hashlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from runner.core.constraints import Count, CountOrZero, Size
from runner.core.source import Array, Batch, Context, Network, SourceExtras, Split, Stream
from runner.core.spec import Spec
from runner.core.state import State
from runner.serving.examples import scale_array
from runner.utils.randomness import generator
from runner.utils.terminal import warn
from runner.workloads.q_learning.episodes import Player

Probability = Annotated[float, Field(ge=0, le=1)]

_EPISODES_AT_A_TIME = 16


class Replay(SourceExtras):
    """Trains on a memory of the latest transitions, and is scored on greedy episodes."""

    def __init__(
        self,
        context: Context,
        *,
        env: str,
        options: dict[str, Any],
        size: Size | None,
        frames: Count,
        longest_episode: Count,
        capacity: Count,
        warmup: Count,
        act_every: Count,
        act_steps: Count,
        epsilon_start: Probability,
        epsilon_end: Probability,
        epsilon_steps: Count,
        val_episodes: CountOrZero,
        test_episodes: CountOrZero,
    ) -> None:
        self._new_player = partial(Player, env, options, size, frames, longest_episode)
        self._scoring_players: list[Player] = []
        self._player, self._seed = self._new_player(), context.seed
        self.act_every, self._act_steps = act_every, act_steps
        self._epsilon = partial(np.interp, xp=[0, epsilon_steps], fp=[epsilon_start, epsilon_end])
        self._sizes = {"train": capacity, "val": val_episodes, "test": test_episodes}
        first = self._player.step(0)
        observation, action_count = first["inputs"], self._player.action_count
        self._memory = {
            name: np.zeros((capacity, *value.shape), value.dtype) for name, value in first.items()
        }
        self.spec = Spec(input_shape=observation.shape, outputs=action_count, target="actions")
        identity = repr([env, options, observation.shape, action_count])
        self.digest = hashlib.sha256(identity.encode()).hexdigest()
        scale = 255 if observation.dtype == np.uint8 else 1
        self.encoding: dict[str, Any] = {"kind": "arrays", "mean": 0, "scale": scale}
        shape = "x".join(map(str, observation.shape))
        self.notes = [f"{env}: observations of {shape}, {action_count} actions"]
        self.sizes_note = (
            f"a memory of {capacity:,}; episodes: {val_episodes:,} val, {test_episodes:,} test"
        )
        self._acted = self._episode = 0
        self._begin_episode()
        self._play(warmup, None)

    def size(self, split: Split) -> int:
        """The memory's capacity, and the episodes that a score is the mean of."""
        return self._sizes[split]

    def follow(self, trained: Network, evaluated: Network) -> None:
        self._trained, self._evaluated = trained, evaluated

    def act(self, step: int) -> dict[str, float]:
        returns = self._play(self._act_steps, self._trained)
        metrics = {"train/epsilon": float(self._epsilon(self._acted))}
        return metrics | ({"train/return": float(np.mean(returns))} if returns else {})

    def _begin_episode(self) -> None:
        self._player.begin(int(generator(self._seed, "episode", self._episode).integers(2**31)))

    def _play(self, steps: int, policy: Network | None) -> list[float]:
        """Act for so many steps. Returns the total reward of each episode that ended."""
        random, player, returns = generator(self._seed, "acting", self._acted), self._player, []
        for _ in range(steps):
            if policy and random.random() >= self._epsilon(self._acted):
                action = policy(scale_array(player.observation[None], self.encoding)).argmax()
            else:
                action = random.integers(player.action_count)
            transition = player.step(int(action))
            for name, value in transition.items():
                self._memory[name][self._acted % self._sizes["train"]] = value
            self._acted += 1
            if transition["ended"]:
                returns.append(player.total_reward)
                self._episode += 1
                self._begin_episode()
        return returns

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        return _Sampling(self._sample, step, batch_size)

    def _sample(self, steps: range, batch_size: int) -> Batch:
        filled = min(self._acted, self._sizes["train"])
        generators = (generator(self._seed, "replay", step) for step in steps)
        rows = np.stack([random.integers(filled, size=batch_size) for random in generators])
        return self._as_batch({name: values[rows] for name, values in self._memory.items()}, rows)

    def _as_batch(self, transitions: Batch, index: Array) -> Batch:
        seen = {
            key: scale_array(transitions[key], self.encoding) for key in ("inputs", "next_inputs")
        }
        return transitions | seen | {"index": index}

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        """The transitions of greedy episodes, which start alike under every seed."""
        transitions, count = self._greedy_transitions(split), 0
        while chunk := list(itertools.islice(transitions, batch_size)):
            stacked = {name: np.stack([row[name] for row in chunk]) for name in chunk[0]}
            yield self._as_batch(stacked, np.arange(count, count + len(chunk)))
            count += len(chunk)

    def _greedy_transitions(self, split: Split) -> Iterator[dict[str, Any]]:
        count = _EPISODES_AT_A_TIME if split == "train" else self._sizes[split]
        seeds = generator(0, split).integers(2**31, size=count).tolist()
        wanted = min(count, _EPISODES_AT_A_TIME)
        while len(self._scoring_players) < wanted:
            self._scoring_players.append(self._new_player())
        players = self._scoring_players[:wanted]
        for first in range(0, count, _EPISODES_AT_A_TIME):
            playing = dict(zip(range(len(players)), seeds[first:], strict=False))
            for index, seed in playing.items():
                players[index].begin(seed)
            while playing:
                observations = np.stack([player.observation for player in players])
                actions = self._evaluated(scale_array(observations, self.encoding)).argmax(-1)
                for index in list(playing):
                    transition = players[index].step(int(actions[index]))
                    yield transition
                    if transition["ended"]:
                        del playing[index]

    def get_state(self) -> State:
        return {
            "memory": {name: values[: self._acted] for name, values in self._memory.items()},
            "acted": self._acted,
            "episode": self._episode,
            "actions": list(self._player.actions),
            "observation": self._player.observation,
        }

    def set_state(self, state: State) -> None:
        for name, values in state["memory"].items():
            self._memory[name][: len(values)] = values
        self._acted, self._episode = state["acted"], state["episode"]
        self._begin_episode()
        for action in state["actions"]:
            self._player.step(action)
        if not np.array_equal(self._player.observation, state["observation"]):
            warn("the environment does not follow its seed, so this run cannot repeat bit for bit.")
            self._begin_episode()


class _Sampling:
    """A stream that reads nothing ahead, since the memory changes between executions."""

    def __init__(self, sample: Callable[[range, int], Batch], step: int, batch_size: int) -> None:
        self._sample, self._step, self._batch_size = sample, step, batch_size

    def take(self, count: int) -> Batch:
        self._step += count
        return self._sample(range(self._step - count, self._step), self._batch_size)
