"""The game of Go: SGF files, and Minigo's training examples."""
