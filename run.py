"""`python run.py …` in a checkout is the same program as `trialrun …` once installed."""

from runner.cli import main

if __name__ == "__main__":
    main()
