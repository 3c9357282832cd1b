"""The vocabulary of `posteriors.py` in each library, and each library's way to sample.

A sampler is made once from a model and data, and then called with a seed and data of that shape.
"""

import jax
import jax.numpy as jnp
import numpy as np


def _recurse(shocks, decay, first):
    """s[0] = first, and s[t] = shocks[t - 1] + decay * s[t - 1]."""
    _, rest = jax.lax.scan(lambda s, shock: (shock + decay * s,) * 2, first, shocks)
    return jnp.concatenate([jnp.array([first]), rest])


def bayesjax_model(model, data):
    import bayesjax as bj

    prior = {}
    special = {
        "Flat": lambda size: bj.Flat(bj.real(size)),
        "HalfFlat": lambda size: bj.Flat(bj.positive(size)),
        "OrderedNormal": lambda size, *args: bj.Ordered(bj.Normal(*args), size),
    }
    laws = {
        "Normal": bj.Normal,
        "Logit": lambda eta: bj.Bernoulli(logits=eta),
        "NormalMixture": lambda p, *args: bj.Mixture(jnp.stack([p, 1 - p]), bj.Normal(*args)),
    }

    class Declare:
        """A first pass, on NumPy values, that only collects the prior."""

        recurse, observe = staticmethod(lambda shocks, *_: shocks), staticmethod(lambda *_: None)

        def param(self, name, family, *args, size=()):
            if family in special:
                prior[name] = special[family](size, *args)
            else:
                prior[name] = getattr(bj, family)(np.full(size, args[0]), *args[1:])
            return np.full(size, 0.5)

    class Likelihood:
        recurse = staticmethod(_recurse)

        def __init__(self, params, data):
            self.param = lambda name, *_, **__: params[name]
            model(self, data)

        def observe(self, family, *args):
            self.law = laws[family](*args)

    model(Declare(), data)
    return bj.Model(prior, lambda params, data: Likelihood(params, data).law)


def bayesjax_sampler(model, data):
    import bayesjax as bj

    built = bayesjax_model(model, data)

    def sample(seed, data):
        post = bj.mcmc(jax.random.key(seed), built, data, progress=False)
        if not post.ok:
            raise RuntimeError(" ".join(post.problems))
        return post.layout.split(np.asarray(post.values))

    return sample


def numpyro_sampler(model, data, dense_mass=False):
    import numpyro
    import numpyro.distributions as dist
    from numpyro.distributions import constraints

    laws = {
        "Flat": lambda: dist.ImproperUniform(constraints.real, (), ()),
        "HalfFlat": lambda: dist.ImproperUniform(constraints.positive, (), ()),
        "HalfStudentT": lambda df, scale: dist.FoldedDistribution(dist.StudentT(df, 0, scale)),
        "Logit": lambda eta: dist.Bernoulli(logits=eta),
        "NormalMixture": lambda p, *args: dist.MixtureSameFamily(
            dist.Categorical(jnp.stack([p, 1 - p])), dist.Normal(*args)
        ),
    }

    class Program:
        recurse = staticmethod(_recurse)

        def __init__(self, data):
            self.y = data["y"]
            model(self, data)

        def param(self, name, family, *args, size=None):
            if family == "OrderedNormal":
                flat = dist.ImproperUniform(constraints.ordered_vector, (), (size,))
                value = numpyro.sample(name, flat)
                numpyro.factor(f"{name}_prior", dist.Normal(*args).log_prob(value).sum())
                return value
            law = (laws.get(family) or getattr(dist, family))(*args)
            return numpyro.sample(name, law.expand([size]) if size else law)

        def observe(self, family, *args):
            numpyro.sample("y", (laws.get(family) or getattr(dist, family))(*args), obs=self.y)

    def program(data):
        Program(data)

    kernel = numpyro.infer.NUTS(program, dense_mass=dense_mass)
    options = {"num_chains": 4, "progress_bar": False, "jit_model_args": True}
    if jax.default_backend() != "cpu":
        options["chain_method"] = "vectorized"  # as its docs advise on one accelerator
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=1000, **options)

    def sample(seed, data):
        mcmc.run(jax.random.key(seed), data)
        return jax.device_get(mcmc.get_samples(group_by_chain=True))

    return sample


def compiled_nuts(program, warmup=1000, draws=1000, **options):
    """One chain of NumPyro's NUTS as a compiled function of a key and the program's arguments."""
    from numpyro.infer import MCMC, NUTS

    @jax.jit
    def sample(key, *args):
        mcmc = MCMC(
            NUTS(program, **options), num_warmup=warmup, num_samples=draws, progress_bar=False
        )
        mcmc.run(key, *args)
        return mcmc.get_samples()

    return sample


def least_ess(draws):
    """Over the entries of one chain's draws, in the bulk and the tails."""
    import arviz

    columns = np.concatenate([np.reshape(x, (len(x), -1)) for x in draws.values()], 1).T
    return min(
        min(arviz.ess(x[None]), arviz.ess(x[None], method="tail", prob=(0.05, 0.95)))
        for x in columns
    )


def nutpie_sampler(model, data, low_rank=False):
    import nutpie
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

    names = []

    class Program:
        def param(self, name, family, *args, size=None):
            names.append(name)
            if family == "OrderedNormal":
                order = {"transform": pm.distributions.transforms.ordered, "initval": [-1.0, 1.0]}
                return pm.Normal(name, *args, shape=size, **order)
            if family == "StudentT":
                return pm.StudentT(name, nu=args[0], mu=args[1], sigma=args[2])
            return getattr(pm, family)(name, *args, shape=size)

        def recurse(self, shocks, decay, first):
            start = pt.as_tensor(np.float64(first))
            rest, _ = pytensor.scan(lambda x, s, d: x + d * s, [shocks], [start], [decay])
            return pt.concatenate([start[None], rest])

        def observe(self, family, *args):
            if family == "Logit":
                pm.Bernoulli("obs", logit_p=args[0], observed=shared["y"])
            elif family == "NormalMixture":
                weights = pt.stack([args[0], 1 - args[0]])
                pm.NormalMixture("obs", weights, args[1], args[2], observed=shared["y"])
            else:
                pm.Normal("obs", *args, observed=shared["y"])

    with pm.Model() as built:
        shared = {key: pm.Data(f"data_{key}", value) for key, value in data.items()}
        model(Program(), shared)
    compiled = nutpie.compile_pymc_model(built)
    options = {"adaptation": "low_rank"} if low_rank else {}

    def sample(seed, data):
        bound = compiled.with_data(**{f"data_{key}": value for key, value in data.items()})
        trace = nutpie.sample(bound, chains=4, seed=seed, progress_bar=False, **options)
        return {name: trace.posterior[name].values for name in names}

    return sample
