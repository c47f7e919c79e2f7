"""Captchas: reading several characters from one image."""

from runner.core.workload import Workload

WORKLOAD = Workload(
    tasks={"characters": "runner.workloads.captcha.task.Characters"},
    decoders={"characters": "runner.workloads.captcha.predicting.TextDecoder"},
)
