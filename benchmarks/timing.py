"""Wall-clock timing shared by the benchmarks."""

import statistics
import time

import jax


def timed(function, *args):
    """The seconds that one call takes, and its result."""
    began = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return time.perf_counter() - began, result


def first_and_repeat(function, make_args, repeats=3):
    """Seconds for the first call and, as a median, for later ones; and the last result.

    `make_args(seed)` gives new arguments for each call. The last seed is `repeats`.
    """
    runs = [timed(function, *make_args(seed)) for seed in range(repeats + 1)]
    return runs[0][0], statistics.median(seconds for seconds, _ in runs[1:]), runs[-1][1]


def report(first, ours, peers, unit="s", scale=1):
    print(f"  first call {first:.2f} s; then {ours * scale:.3g} {unit}")
    for name, seconds in peers.items():
        print(f"  {name}: {seconds * scale:.3g} {unit}, {seconds / ours:.1f}×")
