"""Time bayesjax beside its peers, check the accuracy of each, and print the ratios."""

import argparse
import os
import platform
from pathlib import Path

import jax

from .evidence import bridge, jeffreys
from .exact import arms, quantiles, regions
from .gpu import gpu
from .laplace import laplace
from .latent import bands, latent
from .mixed import counts, crossed, designs, full_bayes, groups, refits
from .nonlinear import nonlinear
from .samplers import logistic, posteriordb
from .scripts import scalars, scripts
from .smoothing import poisson_smoother, smoothing
from .studies import calibration, coverage, memory, normality
from .sweep import sweep

BENCHMARKS = {
    function.__name__: function
    for function in [
        quantiles,
        regions,
        arms,
        laplace,
        logistic,
        posteriordb,
        nonlinear,
        jeffreys,
        bridge,
        refits,
        groups,
        crossed,
        designs,
        full_bayes,
        counts,
        smoothing,
        poisson_smoother,
        latent,
        bands,
        coverage,
        normality,
        calibration,
        memory,
        scripts,
        scalars,
        sweep,
        gpu,
    ]
}
REFERENCE = Path(__file__).parents[2] / "shared" / "reference"

parser = argparse.ArgumentParser(prog="python run.py benchmark", description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all")
parser.add_argument(
    "--posteriordb",
    metavar="FOLDER",
    default=str(REFERENCE),
    help="holds posteriordb.json and data/",
)
parser.add_argument("--pymc", metavar="PYTHON", help="a Python 3.14 with PyMC, nutpie and JAX")
parser.add_argument("--entries", nargs="*", default=[], help="for sweep: only these entry points")
options = parser.parse_args()
if unknown := set(options.names) - set(BENCHMARKS):
    parser.error(f"no benchmark is called {', '.join(unknown)}")

device = jax.devices()[0].device_kind
print(f"JAX {jax.__version__} on {device}, {os.cpu_count()} cores, {platform.machine()}")
for name in options.names or BENCHMARKS:
    print(name, flush=True)
    BENCHMARKS[name](options)
