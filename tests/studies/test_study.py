"""The engine: its random numbers, failures, summaries, interruption and devices."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import bayesjax as bj
from bayesjax.studies.results import Tally

KEY = jax.random.key(0)
GRID = {"scale": [1.0, 3.0], "level": [0, 10**9, 5]}


def draw(key, scale, level):
    x = jax.random.normal(key, (2,))
    return {"x": level + scale * x, "above": x[0] > 0}


@settings(max_examples=4)
@given(st.sampled_from([None, 7, 64, 1000]), st.booleans())
def test_replicates_are_those_of_a_loop_whatever_the_chunk(chunk, keep):
    found = bj.study(KEY, draw, 50, GRID, chunk=chunk, keep=keep)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(KEY, 4), np.arange(50))
    x = np.asarray(jax.vmap(draw, (0, None, None))(keys, 3.0, 1e9)["x"])
    assert_allclose(found.mean["x"][1, 1], x.mean(0), 1e-15)
    assert_allclose(found.mcse["x"][1, 1], x.std(0, ddof=1) / 50**0.5, 1e-7)
    if keep:
        assert_allclose(found.values["x"][1, 1], x, 1e-15)
        assert found.to_pandas(replicates=True).shape == (300, 7)
    row = found.to_pandas().set_index(["scale", "level", "quantity"]).loc[3.0, 10**9, "x[1]"]
    assert row["mean"] == found.mean["x"][1, 1, 1]


def test_new_settings_compile_nothing_and_may_be_shapes_or_text(no_compilation):
    bj.study(KEY, draw, 50, GRID)
    with no_compilation():
        bj.study(KEY, lambda *x, **k: draw(*x, **k), 60, {**GRID, "scale": [2.0, 4.0]})

    def total(key, n, how):
        return getattr(jnp, how)(jnp.ones(n))

    assert bj.study(KEY, total, 3, {"n": [2, 5], "how": ["sum", "mean"]}).mean.tolist() == [
        [2, 1],
        [5, 1],
    ]


@pytest.mark.slow
def test_failures_are_counted_rerun_and_mended():
    model = bj.Model({"a": bj.Flat()}, lambda p: bj.Binomial(3, logits=p["a"]))

    def fit(key):
        y = jax.random.randint(key, (), 0, 3)
        bj.mle(model, {"y": y})
        return y

    with pytest.warns(bj.InferenceWarning, match="replicates failed"):
        found = bj.study(KEY, fit, 40)
    assert_array_equal(found.failed, found.values == 0)
    assert found.failures == found.failed.sum() > 0 and not found.ok
    assert_allclose(found.mean, found.values[~found.failed].mean())
    with pytest.warns(bj.InferenceWarning, match="no finite maximum"):
        assert found.rerun(fit, 1) == 0
    mended = bj.study(KEY, fit, 40, fallback=lambda key: -1)
    assert_array_equal(mended.values, np.where(found.failed, -1, found.values))


def test_an_interrupted_study_goes_on(monkeypatch):
    add = Tally.add

    def add_a_few(self, *args):
        if self.done.sum() >= 70:
            raise KeyboardInterrupt
        add(self, *args)

    with monkeypatch.context() as patch, pytest.warns(bj.InferenceWarning, match="70 of 300"):
        patch.setattr(Tally, "add", add_a_few)
        part = pickle.loads(pickle.dumps(bj.study(KEY, draw, 50, GRID, chunk=10)))
    assert len(part.to_pandas(replicates=True)) == 70
    whole = bj.study(KEY, draw, 60, GRID, resume=part)
    assert_array_equal(whole.values["x"], bj.study(KEY, draw, 60, GRID).values["x"])
    with pytest.raises(ValueError, match="same key, function"):
        bj.study(KEY, lambda key, scale, level: draw(key, 2 * scale, level), 60, GRID, resume=part)
    with pytest.raises(ValueError, match="keep=False"):
        bj.study(KEY, draw, 10**9, GRID)


@pytest.mark.slow
def test_weights_count_rows():
    x, y, w = np.array([-1.0, 0, 1, 2]), np.array([0, 3, 2, 9]), [2, 1, 3, 0]
    for law in [
        lambda p, d: bj.Poisson(jnp.exp(p["a"] * d["x"])),
        lambda p: bj.Poisson(p["a"] ** 2 + 1),
    ]:
        model = bj.Model(bj.Jeffreys({"a": bj.positive()}), law)
        found = bj.map_estimate(model.weighted(w), {"x": x, "y": y})
        want = bj.map_estimate(model, {"x": np.repeat(x, w), "y": np.repeat(y, w)})
        assert_allclose([found.values[0], found.log_density], [want.values[0], want.log_density])


JOB = """
import sys, jax, numpy as np
if len(sys.argv) > 1:
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": sys.argv[1]}
    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), **options)
import bayesjax as bj
from bayesjax.tracing import devices

def mode(key, n):
    model = bj.Model({"m": bj.Normal()}, lambda p: bj.Normal(p["m"], n**-0.5))
    return bj.map_estimate(model, {"y": jax.random.normal(key)}).values[0]

found = bj.study(jax.random.key(0), mode, 21, {"n": [1, 3]})
print("found", jax.device_count(), *found.values.ravel())
if len(sys.argv) > 1:
    try:
        bj.study(jax.random.key(int(sys.argv[2])), jax.random.normal)
    except ValueError as error:
        print(error)
else:  # the paths of several accelerators
    devices._are_separate = lambda: True
    scales = np.arange(1.0, 9002)
    np.testing.assert_allclose(bj.Normal(0, scales).quantile(0.975), 1.959963984540 * scales)
    model = bj.Model({"m": bj.Normal()}, lambda p: bj.Normal(p["m"]))
    post = bj.mcmc(jax.random.key(0), model, {"y": 2})
    assert post.ok and abs(post["m"].mean() - 1) < 0.05 and np.ptp(post.values[:, 0]) > 0
"""


def launch(devices, *arguments):
    paths = {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": os.pathsep.join(sys.path)}
    kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = [sys.executable, "-c", JOB, *arguments]
    return subprocess.Popen(
        command, env=kept | paths | {"JAX_PLATFORMS": "cpu"}, stdout=subprocess.PIPE, text=True
    )


@pytest.mark.slow
def test_several_devices_and_two_hosts_give_the_same_replicates():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    jobs = [launch(4), launch(2, address, "0"), launch(2, address, "1")]
    noise = bj.study(KEY, lambda key, n: jax.random.normal(key) * n / (n + 1), 21, {"n": [1, 3]})
    try:
        outputs = [job.communicate(timeout=200)[0] for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    assert [job.returncode for job in jobs] == [0, 0, 0]
    for output in outputs:
        numbers = np.array(output.split("found")[1].splitlines()[0].split(), float)
        assert_allclose(numbers, [4, *noise.values.ravel()], 1e-9)
    assert "Every process must" in outputs[1]


def shares(key, n):
    y = bj.Binomial(n, 0.3).sample(key)
    return {"share": y / n, "region": bj.Beta(1 + y, 1 + n - y).interval(0.9), "pair": (y, y > 2)}


def test_a_study_pickled_by_version_0_2_opens_and_resumes():
    """The file is `shares`, six times with key 0, as stored under Python 3.11 and JAX 0.10."""
    stored = pickle.loads((Path(__file__).parent / "study-0.2.0.pickle").read_bytes())
    options = {"over": {"n": [5, 25]}}
    resumed = bj.study(jax.random.key(0), shares, 9, resume=stored, **options)
    afresh = pickle.loads(pickle.dumps(bj.study(jax.random.key(0), shares, 9, **options)))
    np.testing.assert_array_equal(stored.values["share"], afresh.values["share"][:, :6])
    np.testing.assert_allclose(resumed.values["region"].lower, afresh.values["region"].lower)
    np.testing.assert_allclose(resumed.mean["share"], afresh.mean["share"])
