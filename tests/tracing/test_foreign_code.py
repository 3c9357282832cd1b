"""Models with loops, solvers and JAX settings of the user's own."""

import subprocess
import sys
import types

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import bayesjax as bj
from bayesjax.models.problem import Problem
from bayesjax.tracing.program import trace
from bayesjax.tracing.rows import block_for

KEY = jax.random.key(0)
SHIFT, TABLE, OPTIONS = 1.0, np.zeros(1), types.SimpleNamespace(shift=0.0)


class Settings:
    shift = 0.0


def total():
    return SHIFT + TABLE.copy()[0] + OPTIONS.shift + Settings.shift


def add(x):
    return x + total()


def add_and_stack(x, _):
    return add(x), None


def add_counting(_, x):
    return add(x)


def add_until(state):
    return state[0] + 1, add(state[1])


def constant_rate(y, t):
    return jnp.full_like(y, total())


CHECKPOINTED = jax.checkpoint(add)
SHIFTED = {
    "scan": lambda x: lax.scan(add_and_stack, x, length=1)[0],
    "fori_loop": lambda x: lax.fori_loop(0, 1, add_counting, x),
    "while_loop": lambda x: lax.while_loop(lambda s: s[0] < 1, add_until, (0, x))[1],
    "cond": lambda x: lax.cond(x < 100, add, add, x),
    "checkpoint": lambda x: CHECKPOINTED(x),
    "odeint": lambda x: x + odeint(constant_rate, jnp.zeros(()), jnp.arange(2.0))[1],
}


@pytest.mark.parametrize("name", SHIFTED)
def test_a_body_that_is_defined_once_sees_a_changed_global(name, monkeypatch):
    shifted = SHIFTED[name]
    model = bj.LogDensity(lambda p: -(shifted(p["x"]) ** 2), {"x": bj.real()})

    def shift():
        return (-Problem(model, None).target.prepare()(jnp.zeros(1))) ** 0.5

    assert shift() == pytest.approx(1)
    for step, change in enumerate(
        [
            (sys.modules[__name__], "SHIFT", 2.0),
            (sys.modules[__name__], "TABLE", np.ones(1)),
            (OPTIONS, "shift", 1.0),
            (Settings, "shift", 1.0),
        ]
    ):
        monkeypatch.setattr(*change)
        assert shift() == pytest.approx(2 + step)
    if name in ("scan", "while_loop"):
        assert bj.map_estimate(model).params["x"] == pytest.approx(-5)


@jax.custom_vjp
def exp(x):
    return jnp.exp(x)


exp.defvjp(lambda x: (exp(x), exp(x)), lambda y, slope: (y * slope,))
TIMES = np.linspace(0, 4, 9)
DECAYS = {
    "custom_vjp": lambda k: exp(-k * TIMES),
    "odeint": lambda k: odeint(lambda y, t, k: -k * y, 1.0, TIMES, k, rtol=1e-10, atol=1e-10),
    "diffrax": lambda k: (
        diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, k: -k * y),
            diffrax.Tsit5(),
            0,
            4,
            0.1,
            1.0,
            args=k,
            saveat=diffrax.SaveAt(ts=TIMES),
            stepsize_controller=diffrax.PIDController(1e-9, 1e-9),
        ).ys
    ),
}
DATA = {"y": 3 * np.exp(-0.7 * TIMES) + 0.1 * np.sin(np.arange(9) ** 2)}


def decay(curve):
    prior = {"a": bj.HalfNormal(10), "k": bj.HalfCauchy(5)}
    return bj.Model(prior, lambda p: bj.Normal(p["a"] * curve(p["k"]), 0.1))


@pytest.mark.parametrize(
    "name",
    ["custom_vjp", *(pytest.param(x, marks=pytest.mark.slow) for x in ["odeint", "diffrax"])],
)
def test_reverse_mode_alone_serves_every_route(name):
    model, plain = decay(DECAYS[name]), decay(lambda k: jnp.exp(-k * TIMES))
    fit, expected = bj.laplace(model, DATA), bj.laplace(plain, DATA)
    assert_allclose([fit.loc, *fit.covariance], [expected.loc, *expected.covariance], 1e-5)
    assert_allclose(bj.mle(model, DATA).values, (best := bj.mle(plain, DATA)).values, 1e-6)
    information = [bj.fisher_information(x, best.params, DATA) for x in (model, plain)]
    assert_allclose(*information, 1e-6)
    exact, post = bj.infer(KEY, plain, DATA), bj.infer(KEY, model, DATA)
    assert_allclose(post.log_evidence, exact.log_evidence, atol=1e-5)
    assert_allclose(bj.mcmc(KEY, model, DATA)["k"].mean(), exact["k"].mean(), atol=0.004)


@pytest.mark.slow
def test_reverse_mode_alone_serves_a_gradient_in_the_data():
    def slope(curve):
        return jax.grad(lambda y: bj.mle(decay(curve), {"y": y}).params["k"])(DATA["y"])

    assert_allclose(slope(DECAYS["custom_vjp"]), slope(lambda k: jnp.exp(-k * TIMES)), 1e-7)


def test_a_loop_over_large_arrays_goes_in_small_batches():
    grid = np.linspace(0, 1, 100_000)

    def step(total, _):
        return total + jnp.sin(total * grid).mean(), None

    program = trace(lambda x: lax.scan(step, x[0], length=3)[0], 1)
    assert block_for(program.width, 1).size * len(grid) <= 2**19


SETTINGS = """
import os
os.environ.update(JAX_ENABLE_X64="0", JAX_NUM_CPU_DEVICES="2")
import jax, numpy as np, bayesjax as bj
from jax.sharding import AxisType, NamedSharding, PartitionSpec
data = {"x": np.linspace(0, 1, 4000), "y": np.cos(np.arange(4000.0))}
mean = data["x"] @ data["y"] / (1 + data["x"] @ data["x"])
with jax.enable_x64(True):
    model = bj.Model({"m": bj.Normal(0, 1)}, lambda p, d: bj.Normal(p["m"] * d["x"], 1))
    key = jax.random.key(0)
    assert abs(bj.quadrature(model, data)["m"].mean() - mean) < 1e-8
    chains = bj.mcmc(key, model, data).values
    assert chains.dtype == float and abs(chains.mean() - mean) < 0.003
    assert abs(bj.study(key, lambda key: 0 * bj.Normal().sample(key) + 1e-300, 9).mean) == 1e-300
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("rows",), (kind,))
        sharded = jax.device_put(data, NamedSharding(mesh, PartitionSpec("rows")))
        assert np.array_equal(bj.mcmc(key, model, sharded).values, chains)
        with jax.set_mesh(mesh):
            assert abs(bj.infer(key, model, sharded)["m"].mean() - mean) < 1e-8
"""


@pytest.mark.slow
def test_a_local_float64_mode_and_sharded_data():
    run = subprocess.run([sys.executable, "-c", SETTINGS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
