# For presets: a TPE search of the default space, or a grid if any values are swept.
defaults:
  - tpe
