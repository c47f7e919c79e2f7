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

name: null  # the MLflow experiment. null: the name of the preset, else of the dataset or data file
id: null    # null: a new, readable id. If set, repeating the command continues that run or sweep
seed: 0     # for initial weights, shuffling and dropout. The split uses data.split_seed
home: null  # the folder that all output goes into. null: $TRIALRUN_HOME, else runs

train:
  steps: null        # set steps or epochs; with neither, training makes one pass
  epochs: 30         # auto: from 100 for a small data set, down to 4 for a very large one
  stop_at: null      # pause once at this step; the learning rate schedule keeps its full length
  max_minutes: null  # pause after this long; the clock restarts on each resume
  batch_size: 64     # the global batch size, across all devices
  micro_batches: 1   # compute each batch in this many parts, to save memory
  l2: 0.0            # adds l2 * sum(w ** 2) / 2 to the loss, except biases and batch-norm offsets
  clip_norm: null    # clip the gradient to this global norm
  ema: null          # decay of a moving average of the weights, which is evaluated and exported
  trainable: null    # name patterns of the variables to train, such as [logits/*]; null: all
  init_from: null    # warm start: a REF, a .keras or weights file, an archive, or a URL
  log_every: 50      # in steps
  eval_every: null   # in steps; null: once per epoch
  patience: null     # stop early after this many evaluations without improvement
  export_to: null    # export the best model to this path when training ends
  export_format: null  # null: infer it from that path

distill:
  teacher: null     # a REF, a file or a URL
  weight: 4.0       # the weight of the cross-entropy against the teacher's softened outputs
  temperature: 4.0

checkpoint:
  every: null          # in steps
  every_minutes: 5
  keep: 5              # how many of the newest checkpoints to keep
  keep_every_hours: 2  # also keep one per this many hours of training; null: keep no extra ones

objective:           # decides which checkpoint and which trial are the best
  metric: null       # null: val/loss, or val/return for data=gym. A Keras metric, such as val/auc,
                     # is added to the task if need be. In a sweep, a list gives a Pareto front;
                     # the first picks the checkpoints
  mode: auto         # min, max, or auto: infer it from the metric's name

tracking:
  uri: null   # null: $MLFLOW_TRACKING_URI, else <home>/mlflow.db
  mode: live  # offline: write only the run folder, and run `trialrun sync` later
  tags: {}    # tracking.tags.KEY=VALUE adds one
  files: []   # data and records stay on this machine, except these: [vocab.txt,run.log]
  register: null  # register the run's model, or the sweep's best, in MLflow under this name

diagnostics:             # auto: on in a single run, off in a sweep
  every: null            # steps between measurements. null: 1,000, or a tenth of a shorter run
  update_ratios: auto    # for each tensor, the norm of one update divided by the tensor's norm
  gradient_norms: auto   # global and for each tensor
  histograms: auto       # of weights and gradients. Here, auto means on if tensorboard is on
  loss_averages: auto    # a moving average of each loss
  throughput: auto       # examples per second, and the fraction of time spent waiting for input
  pictures: auto         # plots: training curves, and the task's own, such as a confusion matrix
  tensorboard: false
  profile: null          # [A,B]: profile steps A to B

hooks: {}  # your own hooks: hooks.NAME._target_=MODULE.FUNCTION, plus hooks.NAME.ARGUMENT=VALUE

sweep:                 # these apply with -m
  space: {}            # for presets: the keys to sweep and their values, in override syntax
  when: {}             # {KEY: {OTHER: [VALUES]}}: sweep KEY only where OTHER has one of the values
  from: null           # the REF of an earlier sweep, whose results a search starts from
  around: []           # settings that a search varies around their present values
  budget: null         # the most that a search may compute, in full trainings. It turns on asha
  confirm: auto        # fresh seeds that measure a search's gain. auto: under a budget or deadline
  workers: null        # trials at once (per batch on a cluster). null: one per GPU, else per core
  max_minutes: null    # a deadline; the clock restarts on each resume
  trial_minutes: null  # stop a trial that takes longer than this, and count it as failed
  max_failures: null   # stop once this many trials have failed
  prune: null          # asha: train on only the best third at each rung; median: stop those behind
  prune_after: 2       # how many evaluations a trial gets before it can be pruned
  keep_top: null       # keep the weights of only this many best configs; null: keep all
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
        trialrun train.py [KEY=VALUE]... [-- ARGS]  run a script or a notebook, as it is. Its own
                                                    settings are script.NAME; --cfg job lists them
        trialrun -m KEY=A,B [KEY=VALUE]...          sweep; add sweep=tpe to search intervals
        trialrun -m sweep=tpe                       search the model's and optimizer's own ranges
        trialrun ui                                 open the results in MLflow
        trialrun runs                               list the runs and sweeps
        trialrun show REF                           summarise one
        trialrun compare REF REF...                 show what differs, and whether it matters
        trialrun resume REF [KEY=VALUE]...          continue one, or make it longer
        trialrun rerun REF [KEY=VALUE]...           start a new one from its config
        trialrun ensemble SWEEP                     average a sweep's best trials in a new run
        trialrun refit REF                          train again, on the validation data too
        trialrun postmortem REF                     say why a run diverged
        trialrun evaluate REF [--split S]           score its model, or on other data with --data
        trialrun explain REF                        show which columns matter, and how it errs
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
