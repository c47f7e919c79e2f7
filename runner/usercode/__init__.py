"""Importing the user's own code, and keeping it as it was when a run began."""
