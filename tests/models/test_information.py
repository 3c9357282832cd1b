import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from scipy import special, stats

import bayesjax as bj

KEY = jax.random.key(0)
POINT = np.array([2.5, 1.3, 0.4])
FAMILIES = {
    "normal": lambda t: bj.Normal(t[0], t[1]),
    "t": lambda t: bj.StudentT(*t),
    "half t": lambda t: bj.HalfStudentT(t[0], t[1]),
    "half cauchy": lambda t: bj.HalfCauchy(t[0]),
    "lognormal": lambda t: bj.LogNormal(t[0], t[1]),
    "exponential": lambda t: bj.Exponential(t[0]),
    "gamma": lambda t: bj.Gamma(t[0], t[1]),
    "inverse gamma": lambda t: bj.InverseGamma(t[0], t[1]),
    "lomax": lambda t: bj.Lomax(t[0], t[1]),
    "beta": lambda t: bj.Beta(t[0], t[1]),
    "binomial": lambda t: bj.Binomial(7, t[2]),
    "poisson": lambda t: bj.Poisson(t[0]),
    "negative binomial": lambda t: bj.NegativeBinomial(t[1], mean=400 * t[0]),
    "known size": lambda t: bj.NegativeBinomial(3, mean=t[0]),
    "beta binomial": lambda t: bj.BetaBinomial(12, t[0], t[1]),
    "categorical": lambda t: bj.Categorical(logits=t),
    "mixture": lambda t: bj.Mixture(jnp.array([t[2], 1 - t[2]]), bj.Normal(t[:2] ** 2, 1)),
}
GRID = np.linspace(-4, 4, 200_001)


def brute_force(family):
    """The mean square of the score, on a fine grid or over the first 60,000 counts."""
    law = family(POINT)
    y, widths = np.arange(60_000.0), 1.0
    if not law.is_discrete:
        free = np.sinh(np.sinh(GRID) / 2) if law.support.lower is None else 1.2 * np.sinh(GRID)
        y = np.asarray(law.support.constrain(free))
        widths = np.exp(law.support.log_slope(free)) * np.gradient(free)
    scores, logs = jax.jit(jax.jacfwd(lambda t: (family(t).log_prob(y),) * 2, has_aux=True))(POINT)
    weights = np.exp(logs) * widths
    return (scores[weights > 0].T * weights[weights > 0]) @ scores[weights > 0]


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_each_scalar_family(family):
    model = bj.Model({"t": bj.Flat(bj.real(3))}, lambda p: family(p["t"]))
    found = bj.fisher_information(model, {"t": POINT})
    np.testing.assert_allclose(found, brute_force(family), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "family",
    [
        lambda t: bj.MultivariateNormal(t[:2], jnp.array([[t[0], t[2]], [t[2], t[1]]])),
        lambda t: bj.DirichletMultinomial(6, t),
    ],
)
def test_vector_families_against_simulation(family):
    model = bj.Model({"t": bj.Flat(bj.real(3))}, lambda p: family(p["t"]))
    value, error = bj.fisher_information(model, {"t": POINT}, key=KEY)
    assert np.all(abs(bj.fisher_information(model, {"t": POINT}) - value) < 4 * error)
    assert np.all(np.diag(error) < 0.1 * np.diag(value))


def weibull(y, k, scale):
    return jnp.log(k / scale) + (k - 1) * jnp.log(y / scale) - (y / scale) ** k


@pytest.mark.parametrize("scale", [1e-8, 3.0, 1e8])
def test_a_users_own_density_in_any_units(scale):
    model = bj.Model(
        bj.Jeffreys({"k": bj.positive(), "s": bj.positive()}),
        lambda p: bj.Custom(weibull, p["k"], p["s"], support=bj.positive()),
    )
    k, c = 1.7, 1 - np.euler_gamma
    exact = [[(np.pi**2 / 6 + c**2) / k**2, -c / scale], [-c / scale, k**2 / scale**2]]
    found = bj.fisher_information(model, {"k": k, "s": scale}, {"y": np.ones(5)})
    np.testing.assert_allclose(found, 5 * np.array(exact), rtol=1e-7)


@pytest.mark.parametrize("rate", [0.01, 30.0, 1e5])
def test_a_users_own_counts(rate):
    def law(p):
        return bj.Custom(lambda y, m: y * jnp.log(m) - m - gammaln(y + 1), p["m"], discrete=True)

    model = bj.Model({"m": bj.Exponential(1)}, law)
    np.testing.assert_allclose(bj.fisher_information(model, {"m": rate}), 1 / rate, rtol=1e-6)


@pytest.mark.slow
def test_a_custom_distribution_has_the_whole_interface():
    law, exact = bj.Custom(weibull, 1.7, 3, support=bj.positive()), stats.weibull_min(1.7, scale=3)
    found = [law.var(), law.log_sf(20), law.quantile(0.2), law.mode()]
    mode = 3 * (0.7 / 1.7) ** (1 / 1.7)
    np.testing.assert_allclose(found, [exact.var(), exact.logsf(20), exact.ppf(0.2), mode], 1e-6)
    model = bj.Model({"m": bj.Flat()}, lambda p: bj.Custom(lambda y, m: -abs(y - m), p["m"]))
    with pytest.raises(ValueError, match="add up to 1"):
        bj.fisher_information(model, {"m": 0})


def test_observed_information_a_simplex_and_a_moving_support():
    model = bj.Model({"w": bj.Dirichlet([1, 1, 1])}, lambda p: bj.Categorical(p["w"]))
    w, data = np.array([0.2, 0.3, 0.5]), {"y": [0, 0, 1, 2]}
    expected = bj.fisher_information(model, {"w": w}, data)
    np.testing.assert_allclose(expected, 4 * (np.diag(1 / w[:2]) + 1 / w[2]))
    observed = bj.fisher_information(model, {"w": w}, data, kind="observed")
    np.testing.assert_allclose(observed, np.diag([2, 1] / w[:2] ** 2) + 1 / w[2] ** 2)
    with pytest.raises(ValueError, match="not regular"):
        bj.fisher_information(bj.Model({"t": bj.Flat()}, lambda p: bj.Uniform(0, p["t"])), {"t": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("support", "chance"), [(bj.bounded(0, 1), lambda t: t), (bj.real(), jax.scipy.special.ndtr)]
)
def test_jeffreys_gives_one_posterior_in_any_parametrisation(support, chance):
    model = bj.Model(bj.Jeffreys({"t": support}), lambda p: bj.Binomial(20, chance(p["t"])))
    post = bj.quadrature(model, {"y": 4})
    exact = np.log(20**0.5 * special.comb(20, 4)) + special.betaln(4.5, 16.5)
    assert post.log_evidence == pytest.approx(exact, abs=1e-7)
    assert chance(post["t"].median()) == pytest.approx(stats.beta.median(4.5, 16.5), abs=1e-7)


@pytest.mark.slow
def test_the_independence_form():
    y, supports = np.array([0.3, 2.5, 1.1, 1.9]), {"mu": bj.real(), "sd": bj.positive()}
    for blocks, power in [(None, 2), ("each", 1)]:
        model = bj.Model(bj.Jeffreys(supports, blocks), lambda p: bj.Normal(p["mu"], p["sd"]))
        mode = bj.map_estimate(model, {"y": y}).params["sd"]
        assert mode**2 == pytest.approx(4 * y.var() / (4 + power))
    logs = [bj.log_prior(model, {"mu": 1, "sd": sd}, {"y": y}) for sd in (1, 2)]
    assert logs[0] - logs[1] == pytest.approx(np.log(2))
    entangled = bj.Jeffreys({"a": bj.positive(), "b": bj.positive()}, "each")
    with pytest.raises(ValueError, match="changes shape"):
        bj.laplace(bj.Model(entangled, lambda p: bj.Beta(p["a"], p["b"])), {"y": y / 3})


@pytest.mark.slow
def test_jeffreys_names_an_unidentified_direction():
    prior = bj.Jeffreys({"a": bj.real(), "b": bj.real(), "sd": bj.positive()})
    with pytest.raises(ValueError, match="singular: a, b are not identified"):
        bj.laplace(bj.Model(prior, lambda p: bj.Normal(p["a"] + p["b"], p["sd"])), {"y": [1, 2, 4]})


def test_the_density_implied_for_a_transformed_parameter():
    found = bj.log_prior({"s": bj.LogNormal(1, 2)}, {"s": 3}, transform=lambda p: jnp.log(p["s"]))
    assert found == pytest.approx(stats.norm.logpdf(np.log(3), 1, 2))
