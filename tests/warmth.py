"""What the process that commands are forked from imports, and how their helpers share in that."""

import gc
import importlib
import io
import os
import signal
import subprocess
import sys
import traceback
from functools import partial

from hydra.core.plugins import Plugins
from tensorflow.python.eager.context import context_safe

for library in (
    *("keras", "hydra", "optuna", "pydantic", "jinja2", "rich.progress", "pyarrow.parquet"),
    *("filelock", "platformdirs", "pydantic.dataclasses", "sklearn.model_selection", "gymnasium"),
    *("matplotlib.figure", "matplotlib.backends.backend_agg", "matplotlib.backends.backend_svg"),
    *("mlflow.store.tracking.sqlalchemy_store", "mlflow.pyfunc", "alembic.command"),
    # Not all of `runner`: a fork hangs if any import has started TensorFlow's threads.
    *(
        "runner.cli.application",
        "runner.run.launch",
        "runner.workers.worker",
        "runner.tracking.mirror",
    ),
    *("psutil", "pytest"),  # For the harness.
):
    importlib.import_module(library)
Plugins.instance()  # It imports every launcher that is installed.


def _use_once():
    """Hydra's parsers and Matplotlib's fonts and text are slow only at their first use."""
    from matplotlib.figure import Figure

    from runner.config.compose import Composer
    from runner.config.overrides import parse_overrides

    Composer().compose(parse_overrides(["model=mlp", "model.widths=[1]", "optimizer.lr=0.1"]))
    figure = Figure(layout="constrained")
    figure.subplots().imshow([[0]])
    figure.savefig(io.BytesIO())


_use_once()
gc.freeze()


class ForkingPopen(subprocess.Popen):
    """Runs trialrun's own helper processes in a fork, for as long as TensorFlow allows one."""

    def __init__(self, args, *more, **options):
        is_ours = args[:3] == [sys.executable, "-P", "-c"]
        if is_ours and not (context_safe() and context_safe()._initialized):
            options["preexec_fn"] = partial(_become, args, options)
        super().__init__(args, *more, **options)


def _become(args, options):
    """In place of `exec`."""
    code = 1
    try:
        kept = {0, 1, 2, *options.get("pass_fds", ())}
        with open(os.devnull) as nothing:  # Not closed, as objects here still hold their numbers.
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - kept:
                os.dup2(nothing.fileno(), descriptor)
        sys.stdin, sys.stdout, sys.stderr = open(0), open(1, "w"), open(2, "w")  # noqa: SIM115
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.environ.update(options.get("env") or {})
        for name in [name for name in sys.modules if name.partition(".")[0] == "runner"]:
            del sys.modules[name]
        sys.argv = ["-c", *args[4:]]
        gc.enable()
        exec(args[3], {})
        code = 0
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
