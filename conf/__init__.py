"""The YAML groups. Hydra finds them through this package."""
