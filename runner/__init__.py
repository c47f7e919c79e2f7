"""Everything that is the same for every experiment. Private: `import trialrun` is the interface."""

from pathlib import Path

# Installed, conf/, models/ and data/ are subpackages, so that they never shadow a user's folders.
# In a checkout they stand beside this package.
if not (Path(__file__).parent / "conf").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
