"""Patterns from a traced program, against the Jacobian at random points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal
from scipy import sparse

from bayesjax.tracing.dependence import Node, propagate

INDEX = np.array([3, 0, 0, 5, -1])
BLOCKS = np.kron(np.eye(3), [[1.0, 2], [0, 3]])


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, slope: (3 * x**2 * slope,))

EXACT = {
    "elementwise": lambda x: jnp.exp(x) * jnp.sin(x[::-1]) + x[0],
    "special": lambda x: jax.scipy.special.gammaln(x) + jax.scipy.special.log_ndtr(x),
    "copies": lambda x: jnp.concatenate([x.reshape(2, 3).T.ravel(), jnp.pad(x[1:5:2], 1)]),
    "stacks": lambda x: jnp.stack(jnp.split(jnp.tile(x, 2), 3), 1),
    "lookup": lambda x: x[INDEX] + lax.dynamic_slice_in_dim(x, INDEX[0] - 2, 5),
    "out of range": lambda x: x.at[INDEX + 2].get(mode="fill", fill_value=7.0),
    "update": lambda x: x.at[INDEX[:2]].set(x[4:]) + lax.dynamic_update_slice(x, x[:2], (3,)),
    "sums by group": lambda x: x.at[INDEX + 1].add(x[1:]),
    "reductions": lambda x: x.reshape(2, 3).sum(0) + x.reshape(3, 2).prod(1),
    "sparse matrix": lambda x: BLOCKS @ x + x @ BLOCKS,
    "dense matrix": lambda x: np.ones((4, 2)) @ x.reshape(2, 3),
    "batched product": lambda x: jnp.einsum("gi,gj->gij", x.reshape(3, 2), x.reshape(3, 2)),
    "jit": lambda x: jax.jit(lambda x, i: (x[i], i + 1))(x, INDEX)[0],
    "checkpoint": lambda x: jax.checkpoint(jnp.diff)(x),
    "custom_jvp": lambda x: jax.nn.softplus(x[1:]),
    "custom_vjp": lambda x: cube(x[::2]),
    "cond": lambda x: lax.cond(x[0] > 1, lambda: x[:3], lambda: x[3:]),
    "switch": lambda x: lax.switch((2 * x[0]).astype(int), [jnp.sin, jnp.flip, jnp.exp], x),
    "where": lambda x: jnp.where(x[0] > 1, x, x[::-1]),
}
SAFE = {
    "scan": lambda x: lax.scan(lambda c, y: (c * y, c), 1.0, x)[1],
    "map": lambda x: lax.map(jnp.sin, x),
    "cumulative": lambda x: jnp.cumsum(x.reshape(2, 3), 1),
    "sort": lambda x: jnp.sort(x.reshape(3, 2)),
    "varying index": lambda x: x[jnp.argmax(x)] * x,
    "triangular": lambda x: jax.scipy.linalg.solve_triangular(BLOCKS[:2, :2], x.reshape(2, 3)),
    "custom_linear_solve": lambda x: jnp.linalg.solve(BLOCKS, x),
    "no rule": lambda x: jnp.fft.rfft(x).real,
}


def pattern(function):
    point = Node((6,), sparse.eye_array(6, dtype=bool, format="csr"))
    return propagate(jax.make_jaxpr(function)(np.ones(6)), [point])[0].pattern.toarray()


def seen(function, jacobian=jax.jacrev):
    points = np.random.default_rng(0).uniform(0.1, 2, (12, 6))
    return np.any(jax.jit(jax.vmap(jacobian(function)))(points) != 0, 0).reshape(-1, 6)


@pytest.mark.parametrize("name", EXACT)
def test_a_pattern_is_that_of_the_jacobian(name):
    assert_array_equal(pattern(EXACT[name]), seen(EXACT[name]))


@pytest.mark.parametrize("name", SAFE)
def test_a_pattern_holds_that_of_the_jacobian(name):
    assert (pattern(SAFE[name]) >= seen(SAFE[name])).all()


@pytest.mark.parametrize("turn", [jnp.sin, lambda x: x + jnp.roll(x, 1)])
def test_a_while_loop(turn):
    def loop(x):
        return lax.while_loop(lambda s: s[0] < 9, lambda s: (s[0] + 1, turn(s[1])), (0, x))[1]

    assert_array_equal(pattern(loop), seen(loop, jax.jacfwd))


def test_a_dense_pattern_is_refused_before_it_is_made():
    point = Node((10**5,), sparse.eye_array(10**5, dtype=bool, format="csr"))
    with pytest.raises(ValueError, match="too densely connected"):
        propagate(jax.make_jaxpr(lambda x: x - x.mean())(np.ones(10**5)), [point])
