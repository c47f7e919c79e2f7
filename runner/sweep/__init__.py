"""Sweeps: propose configs, launch runs and read their folders. No TensorFlow is imported.

`driver` starts or resumes a sweep, and uses the other modules in this order:

1. `space` and `plan` turn the overrides into a config for each point. `baseline` finds out the
   user's own values, `around` makes ranges of them, and `prior` adds an earlier sweep's results.
2. `preflight` and `checks` validate those configs before anything is written.
3. `scheduler` is the loop. `search` draws the points, `routing` orders them for the workers of
   `runner.workers`, and `pruning` holds back the trials that fall behind. `trial_folders` writes
   the trials, `trial_table` reads them, and `display` shows the progress.
4. `budget` and `deadline` say what there is room for, and `confirmation` which trials measure the
   gain.
5. `ranking`, `gain`, `results` and `report` compare the trials and write the outcome.
"""
