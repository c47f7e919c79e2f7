"""trialrun and its peers on the same work, in turns: medians, ratios and final scores."""

import os
from argparse import ArgumentParser

from benchmarks import script_sweep, steps, sweeps
from benchmarks.sweep_works import SWEEPS
from benchmarks.works import WORKS
from runner.utils.environment import prepare_environment


def main() -> None:
    parser = ArgumentParser("python -m benchmarks", description=__doc__)
    names = [*SWEEPS, "script16", *WORKS]
    parser.add_argument("names", nargs="*", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--peer", action="append", choices=sweeps.PEERS, help="of the sweeps (default: all)"
    )
    parser.add_argument("--trials", type=int, default=16, help="of script16, for a shorter look")
    parser.add_argument("--fashion-mnist", help="a folder of its files (default: download them)")
    parser.add_argument("--go", help="9x9 SGF files (default: random games)")
    parser.add_argument("--text", help="a corpus (default: trialrun's own source)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"there is no benchmark {unknown.pop()}")
    prepare_environment()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    paths = {
        "convnet": arguments.fashion_mnist,
        "dual_net": arguments.go,
        "byte_gru": arguments.text,
    }
    for name in arguments.names or names:
        if name in SWEEPS:
            sweeps.compare(name, arguments.rounds, arguments.peer or sweeps.PEERS)
        elif name == "script16":
            script_sweep.compare(arguments.rounds, arguments.trials)
        else:
            steps.compare(name, paths.get(name), arguments.rounds)


main()
