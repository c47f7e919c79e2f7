from runner.artifacts.views import *  # noqa: F403
