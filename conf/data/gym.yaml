# A Gymnasium environment with discrete actions, played by the model as it trains.
_target_: runner.data.gym.Replay
env: CartPole-v1     # an id, MODULE:ID for one that a module registers, or catch
options: {}          # for gymnasium.make
size: null           # turn images grey, and resize them to this side or [HEIGHT,WIDTH]
frames: 1            # how many of the latest observations the model sees
longest_episode: 5000  # actions, where the environment has no lower limit
capacity: 50000      # transitions in the replay memory
warmup: 1000         # random actions before training begins
act_every: 128       # after so many training steps,
act_steps: 256       # take so many actions
epsilon_start: 1.0   # the chance of a random action falls in a line
epsilon_end: 0.04
epsilon_steps: 8000  # over so many actions
val_episodes: 10     # greedy ones, for each score
test_episodes: 50
