"""The integral over latent values, against closed forms and numerical integration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayesjax as bj
from bayesjax.latent.integral import log_marginal, missing_part

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
A, B = RNG.integers(30, size=90), RNG.integers(4, size=90)
Y = RNG.normal(size=30)[A] + RNG.normal(size=4)[B] + RNG.normal(size=90)
COUNTS = {"g": np.repeat(np.arange(6), 3), "y": RNG.poisson(np.repeat([0.2, 1, 1, 3, 0.5, 6], 3))}
POISSON = bj.Model(
    {"m": bj.Normal(0, 2), "sd": bj.HalfNormal(1), "u": lambda p: bj.Normal(jnp.zeros(6), p["sd"])},
    lambda p, d: bj.Poisson(jnp.exp(p["m"] + p["u"][d["g"]])),
)
CROSSED = bj.Model(
    {
        "sd": bj.HalfNormal(np.ones(2)),
        "a": lambda p: bj.Normal(jnp.zeros(30), p["sd"][0]),
        "b": bj.Normal(np.zeros(4), 1),
    },
    lambda p, d: bj.Normal(p["a"][d["a"]] + p["sd"][1] * p["b"][d["b"]], 1),
)


def marginal(model, names, data, nodes=None):
    bound = bj.marginalize(model, names, nodes=nodes).bind(data)
    return lambda theta: log_marginal(bound.joint, jnp.asarray(theta, float), bound.nodes)


def dense_normal(sd, a=A):
    cov = sd[0] ** 2 * (a[:, None] == a) + sd[1] ** 2 * (B[:, None] == B) + np.eye(90)
    return jax.scipy.stats.multivariate_normal.logpdf(Y, np.zeros(90), cov)


def poisson_by_grid(m, sd):
    u = np.linspace(-12, 12, 4001)
    fits = stats.poisson.logpmf(COUNTS["y"][:, None], np.exp(m + u)).reshape(6, 3, -1).sum(1)
    return (special.logsumexp(fits + stats.norm.logpdf(u, 0, sd), 1) + np.log(0.006)).sum()


def test_crossed_gaussian_effects_are_exact_with_their_gradient():
    ours, sd = marginal(CROSSED, ["a", "b"], {"y": Y, "a": A, "b": B}), np.array([0.7, 1.9])
    value, gradient = jax.jit(jax.value_and_grad(ours))(sd)
    assert_allclose(value, dense_normal(sd), 1e-12)
    assert_allclose(gradient, jax.grad(dense_normal)(sd), 1e-9)


def test_new_indices_are_never_answered_from_the_old_structure():
    for a in [A, np.sort(A), A]:
        ours = marginal(CROSSED, ["a", "b"], {"y": Y, "a": a, "b": B})
        assert_allclose(ours([0.7, 1.9]), dense_normal([0.7, 1.9], a), 1e-12)


def test_quadrature_is_the_default_for_scalar_blocks():
    assert_allclose(marginal(POISSON, "u", COUNTS)([0.2, 1.1]), poisson_by_grid(0.2, 1.1), 1e-7)


def test_a_log_density_with_products_sums_and_positive_values():
    def log_density(p, d):
        prior = p["shape"] * jnp.log(p["rate"]).sum() - p["rate"] @ p["rate"]
        return prior + 2 * (d @ jnp.log(p["rate"])) - p["rate"][0] ** 2

    model = bj.LogDensity(log_density, {"shape": bj.positive(), "rate": bj.positive(3)})
    halves = (1.5 + 2 * np.array([1, 4, 2]) + 1) / 2
    exact = (special.gammaln(halves) - np.log(2)).sum() - halves[0] * np.log(2)
    assert_allclose(marginal(model, "rate", [1.0, 4, 2], nodes=40)([1.5]), exact, 1e-7)


def test_bad_arguments_name_their_cause():
    with pytest.raises(KeyError, match="no parameter 'v'"):
        bj.marginalize(POISSON, ["v"])
    with pytest.raises(ValueError, match="independent blocks"):
        bj.mle(bj.marginalize(CROSSED, ["a", "b"], nodes=5), {"y": Y, "a": A, "b": B})
    with pytest.raises(ValueError, match="depends on 'sd', which is integrated out"):
        bj.mle(bj.marginalize(POISSON, ["sd"]), COUNTS)
    with pytest.raises(IndexError, match="index 6"):
        bj.mle(bj.marginalize(POISSON, ["u"]), COUNTS | {"g": COUNTS["g"] + 1})
    with pytest.raises(ValueError, match="coefficients="):
        bj.reml(POISSON, COUNTS)


@pytest.mark.slow
def test_second_derivatives_are_exact():
    ours, sd = marginal(CROSSED, ["a", "b"], {"y": Y, "a": A, "b": B}), np.array([0.7, 1.9])
    assert_allclose(jax.jit(jax.hessian(ours))(sd), jax.hessian(dense_normal)(sd), 1e-9)
    for nodes in (1, 5):
        ours, theta = marginal(POISSON, "u", COUNTS, nodes), np.array([0.2, 1.1])
        gradient, steps = jax.jit(jax.grad(ours)), 1e-5 * np.eye(2)
        slopes = [(ours(theta + x) - ours(theta - x)) / 2e-5 for x in steps]
        bends = [(gradient(theta + x) - gradient(theta - x)) / 2e-5 for x in steps]
        assert_allclose(gradient(theta), slopes, 1e-6)
        assert_allclose(jax.jit(jax.hessian(ours))(theta), bends, 1e-6)


@pytest.mark.slow
def test_pairs_by_quadrature_and_the_error_of_laplace_on_a_chain():
    y, theta = np.array([[0.0, 3], [1, 0], [5, 2], [0, 0]]), jnp.array([0.8])
    grid = np.linspace(-8, 8, 321)
    steps = stats.norm.pdf(grid[:, None] - 0.6 * grid, 0, 0.8) * 0.05

    def by_filtering(counts):
        mass = stats.norm.pdf(grid, 0, 1) * 0.05 * stats.poisson.pmf(counts[0], np.exp(grid))
        for count in counts[1:]:
            mass = steps @ mass * stats.poisson.pmf(count, np.exp(grid))
        return np.log(mass.sum())

    def chains(count, size):
        prior = {
            "sd": bj.HalfNormal(1),
            "u": lambda p: bj.AR1(jnp.full(count, 0.6), p["sd"], size=size),
        }
        return bj.Model(prior, lambda p: bj.Poisson(jnp.exp(p["u"])))

    pairs = marginal(chains(4, 2), "u", {"y": y}, nodes=15)
    assert_allclose(pairs(theta), sum(map(by_filtering, y)), 1e-6)
    y = np.tile(y.ravel(), 5)
    joint = bj.marginalize(chains(1, 40), "u").bind({"y": y[None]}).joint
    error = by_filtering(y) - log_marginal(joint, theta, 1)
    assert_allclose(jax.jit(missing_part, static_argnums=2)(joint, theta, 1), error, 0.25)


@pytest.mark.slow
def test_a_posterior_and_its_evidence():
    post = bj.infer(KEY, bj.marginalize(POISSON, "u"), COUNTS)
    m, sd = np.meshgrid(np.arange(-5, 5, 0.2), np.arange(0.05, 5, 0.1))
    logs = np.vectorize(poisson_by_grid)(m, sd) + stats.norm.logpdf(m, 0, 2)
    logs += stats.halfnorm.logpdf(sd)
    assert_allclose(post.log_evidence, special.logsumexp(logs) + np.log(0.02), atol=1e-3)
    assert_allclose(post["sd"].mean(), (special.softmax(logs) * sd).sum(), 1e-3)
    assert post.ok and post.is_discrete and post.integration_error < 0.01


@pytest.mark.slow
def test_laplace_on_small_binary_groups_is_not_ok_by_any_route():
    rng, g = np.random.default_rng(1), np.arange(1200) // 2
    data = {"g": g, "y": rng.random(1200) < special.expit(2 * rng.normal(size=600)[g])}
    prior = {"sd": bj.HalfNormal(3), "u": lambda p: bj.Normal(jnp.zeros(600), p["sd"])}
    model = bj.Model(prior, lambda p, d: bj.Bernoulli(logits=p["u"][d["g"]]), latent="u")
    exact = bj.mle(model, data)
    for route in [bj.mle, bj.laplace]:
        with pytest.warns(bj.InferenceWarning, match="integral over the latent values"):
            rough = route(bj.marginalize(model, "u", nodes=1), data)
        moved = abs(rough["sd"].median() - exact.params["sd"]) / rough["sd"].sd()
        assert not rough.ok and 0.5 < rough.integration_error / moved < 1.5


@pytest.mark.slow
def test_it_transforms_and_confines_a_failure():
    prior = {"sd": bj.HalfNormal(9), "u": lambda p: bj.Normal(jnp.zeros(3), p["sd"])}
    model = bj.Model(prior, lambda p, d: bj.Normal(p["u"][d["g"]], 1), latent="u")

    def variance(y, g):
        return bj.mle(model, {"y": y, "g": g}).params["sd"] ** 2

    y, g = np.array([[3.0, -2, 5], [1, np.nan, 2], [4, 4, -1]]), np.array([2, 0, 1])
    # Traced indices leave the pattern unknown, and so dense.
    assert_allclose(jax.jit(jax.vmap(variance, (0, None)))(y, g), (y**2).mean(1) - 1, 1e-7)
    assert_allclose(jax.jit(jax.grad(lambda y: variance(y, g)))(y[0]), 2 * y[0] / 3, 1e-6)


def test_differences_across_blocks_that_are_dropped_are_no_terms():
    def log_density(p):
        steps = (p["u"][1:] - 0.6 * p["u"][:-1])[::2]
        return -(steps**2).sum() / p["v"] - ((p["u"] - Y[:6]) ** 2).sum()

    model = bj.LogDensity(log_density, {"v": bj.positive(), "u": bj.real(6)})
    assert bj.marginalize(model, "u").bind(None).joint.structure.blocks is None


@pytest.mark.slow
def test_gamma_rates_make_a_negative_binomial():
    y = np.random.default_rng(0).negative_binomial(2, 0.5, 200)
    prior = {"m": bj.Gamma(2, 1), "k": bj.Gamma(2, 1)}
    prior |= {"u": lambda p: bj.Gamma(jnp.full(200, p["k"]), p["k"])}
    fit = bj.mle(bj.Model(prior, lambda p: bj.Poisson(p["m"] * p["u"]), latent="u"), {"y": y})
    exact = bj.mle(*bj.glm("y ~ 1", {"y": y}, "negative_binomial"))
    assert_allclose([*fit.params.values()], [y.mean(), exact.params["shape"]], 2e-3)
