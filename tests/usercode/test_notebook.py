"""trialrun in a real Jupyter kernel, with everything defined in its cells."""

import sys
import textwrap

import pytest
from jupyter_client import KernelManager

from tests.harness import ROOT

CELLS = [
    """
    import json, time
    import numpy as np, tensorflow as tf, trialrun
    from tensorflow import keras

    x = np.random.default_rng(0).normal(size=(300, 4)).astype("float32")
    y = (x.sum(1) > 0).astype("int64")
    quiet = "tracking.mode=offline diagnostics.pictures=false "
    """,
    """
    @tf.function
    def squash(x):
        if tf.reduce_max(x) > 100:  # AutoGraph needs this cell's source, in a worker too.
            x = x / 100
        return x

    @keras.utils.register_keras_serializable()
    class Squash(keras.layers.Layer):
        def call(self, x):
            return squash(x)
    """,
    """
    def build(width=4):
        dense = keras.layers.Dense
        model = keras.Sequential([dense(width, "relu"), Squash(), dense(2)])
        model.build((None, 4))
        model.compile(keras.optimizers.SGD(0.05), keras.losses.SparseCategoricalCrossentropy(True))
        return model

    def load():
        return x, y

    def dawdle(report):
        time.sleep(0.05)
    """,
]


class Notebook:
    def __init__(self, manager):
        self._manager, self._client = manager, manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(120)

    def run(self, cell, interrupt_at=None):
        """Returns the name of the cell's error, if any, and the text that it showed."""
        shown = []

        def watch(message):
            nonlocal interrupt_at
            assert message["msg_type"] != "display_data"
            shown.append(message["content"].get("text", ""))
            if interrupt_at and interrupt_at in shown[-1]:
                interrupt_at = None
                self._manager.interrupt_kernel()

        reply = self._client.execute_interactive(
            textwrap.dedent(cell), output_hook=watch, timeout=300, stop_on_error=False
        )["content"]
        return reply.get("ename"), "".join(shown) + "\n".join(reply.get("traceback", []))

    def output(self, cell):
        error, text = self.run(cell)
        assert not error, text
        return text


@pytest.fixture
def notebook(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(project.path / "ipython"))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(project.path / "runtime"))
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # Or the kernel would not capture its descriptors.
    manager = KernelManager(ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=project.path)
    try:
        notebook = Notebook(manager)
        for cell in CELLS:
            notebook.output(cell)
        yield notebook
        notebook._client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_run_a_sweep_and_an_interrupted_run(project, notebook):
    call = "trialrun.run(quiet + 'train.steps=300 model.width=8 id={}', model=build, data=load{})"
    text = notebook.output("whole = " + call.format("whole", ""))
    assert "Finished at step 300" in text
    assert "\x1b" not in text
    assert float(notebook.output("print(whole.history['val/loss'].min())")) < 0.3

    broken = "again = " + call.format("broken", ", hooks=[dawdle]")
    error, text = notebook.run(broken, interrupt_at="steps/s")
    assert error == "KeyboardInterrupt"
    assert "repeat the call with id=broken" in text
    assert 0 < project.run("broken").result["step"] < 300
    assert "resuming from step" in notebook.output(broken)
    assert project.run("broken").digest == project.run("whole").digest
    assert project.run("broken").result["exact"]

    notebook.output("""
        words = quiet + "train.steps=300 model.width=2,8 sweep.workers=1 name=digits id=swept"
        swept = trialrun.sweep(words, model=build, data=load)
    """)
    assert [trial.result["status"] for trial in project.swept().trials] == ["finished"] * 2
    assert project.swept().trials[1].digest == project.run("whole").digest
    cells = (project.swept().path / "code/from-python/notebook-cells.py").read_text()
    assert "class Squash" in cells
    assert "# AutoGraph needs this cell's source" in cells
    assert "print(whole" not in cells

    # A new process does not have the layer.
    assert project("export", "whole", "--format", "saved_model", "--output", "exported").code == 0
