"""From settings to a source, a task, a model and an optimizer."""
