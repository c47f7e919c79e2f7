"""`data=captcha`: images of characters."""

from runner.workloads.captcha.source import captcha

__all__ = ["captcha"]
