defaults:
  - _self_
  - data: digits
  - model: mlp
  - task: auto
  - learner: plain
  - optimizer: adam
  - decay: constant
  - backend: auto
  - sweep: grid
  - experiment: null
  - debug: null
  - override hydra/sweeper: trialrun
  - override hydra/launcher: warm
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

name: null  # the MLflow experiment. null: the preset, else the data set's or data file's name
id: null    # null: a fresh, readable id. Given: the same command again continues that run or sweep
seed: 0     # weights, order and dropout. The split has its own data.split_seed
home: null  # everything is written below it. null: $TRIALRUN_HOME, else runs

train:
  steps: null        # steps or epochs; with neither, one pass
  epochs: 30
  stop_at: null      # pause at this step, once; the schedule keeps its full length
  max_minutes: null  # pause after this long, counted for each start
  batch_size: 64     # global, whatever the number of devices
  micro_batches: 1   # parts that one batch is computed in, to save memory
  l2: 0.0            # adds l2 * sum(w ** 2) / 2, over all but biases and batch-norm offsets
  clip_norm: null    # the largest global norm of the gradient
  ema: null          # decay of the weight average, which is then what is evaluated and exported
  trainable: null    # patterns of the variables to update, such as [logits/*]; null: all
  init_from: null    # warm start: a REF, a .keras or weights file, an archive, or a URL
  log_every: 50      # steps
  eval_every: null   # steps; null: each epoch
  patience: null     # evaluations without improvement before stopping
  export_to: null    # a path to export the best model to, at the end
  export_format: null  # null: as that path's name says

distill:
  teacher: null     # a REF, a file or a URL
  weight: 4.0       # of the cross-entropy with the teacher's softened outputs
  temperature: 4.0

checkpoint:
  every: null          # steps
  every_minutes: 5
  keep: 5              # the newest ones
  keep_every_hours: 2  # and one for each such span of training; null: none

objective:           # picks the best checkpoint and the best trial
  metric: val/loss   # in a sweep, a list gives a Pareto front; its first picks the checkpoints
  mode: auto         # min, max, or auto: from the metric's name

tracking:
  uri: null   # null: $MLFLOW_TRACKING_URI, else <home>/mlflow.db
  mode: live  # offline: write only the folder, and sync later
  tags: {}    # tracking.tags.KEY=VALUE adds one
  register: null  # a name in MLflow's registry for the run's, or the sweep's best, model

diagnostics:             # auto: on in a single run, off in a sweep
  every: null            # steps between looks at the tensors. null: 1,000, or a tenth of a shorter run
  update_ratios: auto    # for each tensor, the norm of one step's update over its own
  gradient_norms: auto   # global and for each tensor
  histograms: auto       # of weights and gradients. Here, auto means on with tensorboard
  loss_averages: auto    # beside each loss
  throughput: auto       # examples per second, and the share of time spent waiting for input
  pictures: auto         # curves, and the task's own, such as a confusion matrix
  tensorboard: false
  profile: null          # [A,B]: profile steps A to B

hooks: {}  # your own: hooks.NAME._target_=MODULE.FUNCTION, with its arguments beside it

sweep:                 # with -m
  space: {}            # for a preset: keys and what to sweep them over, written as overrides are
  workers: null        # trials at a time, or in a cluster's batch. null: one for each GPU, else for each core
  max_minutes: null    # pause after this long, counted for each start
  trial_minutes: null  # a trial that takes longer is ended, and counts as failed
  max_failures: null   # stop once this many trials have failed
  prune: null          # asha or median: end trials that fall behind
  prune_after: 2       # evaluations that every trial is given
  keep_top: null       # keep weights for only this many of the best configs; null: for all
  dry_run: false       # check and list the trials, and write nothing

hydra:
  # Hydra writes no files of its own: the run folder is the record.
  run:
    dir: .
  output_subdir: null
  job:
    name: trialrun
    chdir: false
  help:
    app_name: trialrun
    template: |
      trialrun trains TensorFlow models from composable configs and records them in MLflow.

        trialrun [GROUP=OPTION]... [KEY=VALUE]...   train; with no arguments, an MLP on digits
        trialrun -m KEY=A,B [KEY=VALUE]...          sweep; add sweep=tpe to search intervals
        trialrun ui                                 open the results in MLflow
        trialrun runs                               list the runs and sweeps
        trialrun show REF                           summarise one
        trialrun resume REF [KEY=VALUE]...          continue one, or make it longer
        trialrun rerun REF [KEY=VALUE]...           start a new one from its config
        trialrun postmortem REF                     say why a run diverged
        trialrun evaluate REF [--split S]           score its model, or on other data with --data
        trialrun predict REF INPUT                  predict from a table, images or arrays
        trialrun export REF --format F              write it for serving or sharing
        trialrun generate REF                       write files with a model of bytes
        trialrun convert sgf INPUT... --output DIR  turn Go games into training records
        trialrun sync [REF]                         bring MLflow up to date with the folders
        trialrun delete REF                         remove one

      REF is an id or the start of one, NAME/ID, SWEEP/17, a folder, an MLflow run id, or last.
      Where a model is wanted, it may also end in @last or @STEP, or be an exported file or a URL.
      Each subcommand has its own --help, and --hydra-help lists Hydra's flags.

      == Groups ==

      $APP_CONFIG_GROUPS
      == Settings ==

      $CONFIG
