"""Text and other files as bytes: predicting the next one, and generating new files."""
