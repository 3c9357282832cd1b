"""The log evidence of a logistic regression by PyMC's SMC: the seconds and values of six runs."""

import json
import logging
import sys

import numpy as np
import pandas
import pymc

from .timing import timed


def estimate(model, seed):
    trace = pymc.sample_smc(model=model, chains=4, cores=2, random_seed=seed, progressbar=False)
    stages = np.hstack(trace.sample_stats["log_marginal_likelihood"].values.ravel())
    return pandas.Series(stages, dtype=float).dropna().tolist()  # one for each chain


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    x, y = map(np.array, json.loads(sys.argv[1]))
    with pymc.Model() as model:
        pymc.Bernoulli("y", logit_p=x @ pymc.Normal("b", 0, 10, shape=x.shape[1]), observed=y)
    print(json.dumps([timed(estimate, model, seed) for seed in range(6)]))
