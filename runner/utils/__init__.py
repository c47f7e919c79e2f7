"""Files, the terminal, the environment and downloads. Nothing here knows what a run is."""
