"""The packages to install. pyproject.toml can find some or name some, but not do both."""

from setuptools import find_packages, setup

# These stand beside runner/ in a checkout. See `package-dir` in pyproject.toml.
BESIDE = ["runner.conf", "runner.data", "runner.models", "hydra_plugins"]

setup(packages=[*find_packages(include=["runner", "runner.*"]), *BESIDE])
