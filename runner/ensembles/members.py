from runner.store.members import *  # noqa: F403
