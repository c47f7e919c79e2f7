# A Gymnasium environment with discrete actions, played by the model as it trains.
_target_: runner.data.gym.Replay
env: CartPole-v1     # an id, MODULE:ID if a module registers it, or catch (built in)
options: {}          # arguments for gymnasium.make
size: null           # convert images to greyscale, and resize to this side or [HEIGHT,WIDTH]
frames: 1            # how many of the latest observations the model sees
longest_episode: 5000  # the most actions in an episode, unless the environment's limit is lower
capacity: 50000      # transitions in the replay buffer
warmup: 1000         # random actions before training begins
act_every: 128       # training steps between rounds of play
act_steps: 256       # actions in each round of play
epsilon_start: 1.0   # the probability of a random action at the start
epsilon_end: 0.04    # it falls linearly to this value
epsilon_steps: 8000  # over this many actions
val_episodes: 10     # greedy episodes per evaluation
test_episodes: 50
