"""Applying `backend.batch_shards` to a run's step, which is traced whole first."""

from runner.backends.batch_shards import is_mostly_convolutions, shards_break_even_steps
from runner.backends.xla import count_weights
from runner.config.settings import Switch
from runner.nn.graph_cache import digest_of
from runner.nn.step_cost import measure_step
from runner.training.engine import Engine
from runner.training.trainer import Trainer


def choose_batch_shards(trainer: Trainer, steps: int, asked: Switch, pinned: int | None) -> None:
    """`steps` counts all that the step will run, over every trial that shares it."""
    engine = trainer.engine
    if not isinstance(engine, Engine) or engine.step_config.most_batch_shards == 1 or pinned == 1:
        return
    trainer.trace()
    graph = engine.feed.first_graph
    cost = measure_step(graph.traced, trainer.hyperparams.batch_size)
    is_asked = asked is True or pinned is not None
    pays = steps >= shards_break_even_steps(cost, count_weights(engine.model))
    # Shards run in a second runtime, which shares only the variables with the first.
    if not ((is_asked or pays) and digest_of(graph.traced) and cost.has_only_variables):
        return
    batch = trainer.next_batch()
    convolutions_suffice = cost.convolves if is_asked else is_mostly_convolutions(cost)
    if convolutions_suffice or engine.keeps_rows_apart(batch):
        engine.shard(batch)
        trainer.prepare_feed()
