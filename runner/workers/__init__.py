"""The processes that run a sweep's trials, and what they keep from one to the next."""
