# Q-learning: fits the value of the action taken to its reward plus the target network's discounted
# value of the next state.
_target_: runner.workloads.q_learning.task.QLearning
discount: 0.99
target_every: 128  # steps between updates of the target network
loss: huber
