# Ordinary training.
_target_: runner.learners.learner.Learner
