from runner.artifacts.averaging import *  # noqa: F403
