"""The fault drill: `python -m tests.drill`. The tests run a short form of each part."""
