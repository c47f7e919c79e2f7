"""A task's optional parts count whether or not it subclasses `TaskExtras`."""

from runner.core.task import NoTask, task_extras


class Plain(NoTask):
    train_metrics = ("spread",)

    def adapt(self, shape, ending):
        self.output_shape = shape

    @property
    def notes(self):
        return [f"for {self.output_shape}"]


def test_a_task_has_its_own_parts_and_the_defaults_of_the_others():
    extras = task_extras(Plain())
    extras.restore((3,), {})  # The default calls the task's `adapt`.
    assert (extras.train_metrics, extras.notes) == (("spread",), ["for (3,)"])
    assert (extras.decoding, extras.attach(None)) == ({"kind": "outputs"}, [])
