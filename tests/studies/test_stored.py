"""Studies that version 0.2.0 pickled, with key 0, whose functions returned whole results."""

import pickle
from pathlib import Path

import jax
import numpy as np
from numpy.testing import assert_allclose

import bayesjax as bj

COIN = bj.Model({"p": bj.Beta(2, 2)}, lambda p: bj.Binomial(20, p["p"]))


def load(name):
    return pickle.loads((Path(__file__).parent / f"{name}-0.2.0.pickle").read_bytes())


def test_each_kind_of_result_reads_as_it_did():
    for study in [load("fits"), pickle.loads(pickle.dumps(load("fits")))]:
        fits = study.values
        assert_allclose(fits["mode"].params["p"], [0.3, 0.3])
        assert_allclose(fits["laplace"]["p"].sd(), [0.045045773, 0.045045773])
        assert_allclose(fits["importance"]["p"].mean(), [0.305450893, 0.311475954])
        assert_allclose(fits["loo"].elpd, [-11.657007948, -12.290972457])
        assert_allclose(fits["mixed"].sds["g"][:, 0], [2.749676974, 2.652993041])
        assert_allclose(fits["smoothed"].latent.mean()[:, 3], [2.542406528, 2.044909436])
        assert_allclose(fits["exact"].mean(), [0.307692308, 0.307692308])
        assert_allclose(study.mean["loo"].elpd, np.mean(fits["loo"].elpd))
        first = jax.tree.map(lambda x: x[0], fits)
        assert all(repr(result) for result in first.values()) and len(study.to_pandas())


def test_a_study_of_modes_resumes():
    def mode(key):
        return bj.mle(COIN, {"y": bj.Binomial(20, 0.3).sample(key, 3)})

    resumed = bj.study(jax.random.key(0), mode, 6, resume=load("modes"))
    afresh = bj.study(jax.random.key(0), mode, 6)
    assert_allclose(resumed.values.params["p"], afresh.values.params["p"])
    assert_allclose(resumed.sd.params["p"], afresh.sd.params["p"])
