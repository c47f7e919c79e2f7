"""Captchas: reading several characters from one image."""
