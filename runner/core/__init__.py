"""The protocols that the parts of a run follow, and their types."""

RULES = 2
"""The version of the rules by which data and models are interpreted.

Correcting a default or an interpretation raises it, and a run keeps the version that it began with.
"""
