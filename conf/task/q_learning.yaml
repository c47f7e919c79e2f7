# The value of the action taken, against its reward and a target network's next value.
_target_: runner.tasks.q_learning.QLearning
discount: 0.99
target_every: 128  # steps between copies into the target network
loss: huber
