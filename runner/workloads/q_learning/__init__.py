"""Q-learning: playing a Gymnasium environment, and learning from a replay memory."""
