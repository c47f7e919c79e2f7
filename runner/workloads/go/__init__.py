"""The game of Go: SGF files, Minigo's training examples, and the next move."""
