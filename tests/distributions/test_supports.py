import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesjax as bj

SUPPORTS = [
    bj.real(2, 3),
    bj.positive(2),
    bj.bounded([0, -5], 3),
    bj.bounded(None, 2.0),
    bj.simplex(2, 4),
    bj.ordered(3),
    bj.ordered(2, 3, lower=0, upper=2),
]


@pytest.mark.parametrize("support", SUPPORTS)
def test_maps_invert_and_have_the_stated_jacobian(support):
    free = jnp.asarray(np.random.default_rng(0).normal(size=support.free_shape))
    value = support.constrain(free)
    assert value.shape == support.shape
    np.testing.assert_allclose(support.unconstrain(value), free, atol=1e-10)

    def independent_entries(u):
        value = support.constrain(u)
        return value if value.shape == u.shape else value[..., :-1]

    jacobian = jax.jacfwd(independent_entries)(free).reshape(support.size, support.size)
    assert support.log_slope(free).sum() == pytest.approx(np.linalg.slogdet(jacobian)[1])


def test_bad_supports_are_refused():
    with pytest.raises(ValueError, match="upper must be above lower"):
        bj.bounded(2, 1)
    with pytest.raises(ValueError, match="number of entries"):
        bj.simplex()
