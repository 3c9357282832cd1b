"""`mcmc` and `gibbs`: the arguments of the samplers, turned into plans."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from ...models.model import AbstractModel
from ...models.problem import Problem
from ...models.proposals import conditional_proposal
from ...models.target import Target
from ...numerics.maximise import DENSE_LIMIT
from ...tracing.inputs import Array, as_key
from .chains import Plan
from .kernels import KERNELS, Block
from .sampled import SampledPosterior
from .sampler import Request, sample


def automatic_plans(target: Target, request: Request) -> list[Plan]:
    names = ["hmc", "nuts"] if target.free.size <= DENSE_LIMIT else ["nuts"]
    return [request.plan(name, target) for name in names]


def mcmc(
    key: Array,
    model: AbstractModel,
    data: Any = None,
    *,
    method: Literal["auto", "hmc", "nuts", "metropolis"] = "auto",
    chains: int = 4,
    draws: int = 1000,
    warmup: int | None = None,
    target_accept: float | None = None,
    proposal: Callable[..., Any] | None = None,
    evidence: bool = False,
    init: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> SampledPosterior:
    """Sample the posterior with BlackJAX, with nothing to tune.

    A plain call finds the modes and tests the Laplace approximation. If there is one mode and it
    is nearly normal, HMC runs in the coordinates that the Hessian whitens. Otherwise, or if a check
    fails, adapted NUTS runs, with jumps between any separate modes; then with smaller steps after
    divergences, or for longer if it mixed slowly. Under `jit` or `vmap`, "auto" is one run of NUTS.

    Args:
        method: Forces a kernel; `ok` still reports the checks. "metropolis" is an adaptive random
            walk, which needs no derivatives.
        chains: The number of chains.
        draws: The number kept from each chain.
        warmup: The number discarded from each: by default 60 for HMC and else 450.
        target_accept: The acceptance rate to adapt to: by default 0.95, or for a random walk from
            0.44 in one dimension to 0.234 in many.
        proposal: For "metropolis", your own: `(params, data)` or `params` to a dict with the
            distribution of each parameter's next value. Its density gives the Hastings ratio.
        evidence: Whether to estimate `log_evidence` and its error, by bridge sampling.
        init: Where the search for the modes begins.
        progress: Whether a plain call that takes over two seconds shows a bar.
    """
    key, problem = as_key(key), Problem(model, data, init)
    target, size = problem.target, problem.target.free.size
    request = Request(chains, draws, warmup, target_accept, evidence, progress).checked(target)
    if method not in ("auto", *KERNELS):
        raise ValueError(f"method must be 'auto', 'hmc', 'nuts' or 'metropolis', not {method!r}.")
    if method == "hmc" and size > DENSE_LIMIT:
        raise ValueError(
            f"method='hmc' needs the dense Hessian, and takes at most {DENSE_LIMIT} parameters, "
            f"but this model has {size}. Use 'auto' or 'nuts'."
        )
    if proposal is None:
        plans = (
            automatic_plans(target, request) if method == "auto" else [request.plan(method, target)]
        )
    elif method in ("auto", "metropolis") and callable(proposal):
        block = Block(
            "proposal", None, conditional_proposal(problem, target.layout.names, proposal)
        )
        plans = [request.plan("metropolis", target, (block,))]
    else:
        raise ValueError("proposal must be a function of the parameters, for method='metropolis'.")
    return sample(key, problem, plans, request)


def gibbs(
    key: Array,
    model: AbstractModel,
    data: Any = None,
    *,
    blocks: Mapping[str | tuple[str, ...], Any],
    chains: int = 4,
    draws: int = 1000,
    warmup: int | None = None,
    evidence: bool = False,
    init: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> SampledPosterior:
    """Sample by updating one block of parameters after another, with the checks of `mcmc`.

    Args:
        blocks: For a name or a tuple of names, its step: "metropolis", "hmc", "nuts", or a function
            of `(params, data)` or `params` that returns the block's conditional distribution (a
            dict of them for several names). Parameters left out form a last block, under NUTS.

    A conditional is checked against the model at every step, by the Metropolis-Hastings rule. So a
    slip in it costs speed and not accuracy, and shows as that block's mean of
    `post.statistics["acceptance_rate"]` being under 1.
    """
    key, problem = as_key(key), Problem(model, data, init)
    target, request = problem.target, Request(chains, draws, warmup, None, evidence, progress)
    if not isinstance(blocks, Mapping):
        raise TypeError("blocks must be a dict, such as {'mu': conditional, ('a', 'b'): 'hmc'}.")
    steps = {(x,) if isinstance(x, str) else tuple(x): step for x, step in blocks.items()}
    if rest := tuple(x for x in target.layout.names if not any(x in names for names in steps)):
        steps[rest] = "nuts"
    built = []
    for names, step in steps.items():
        positions = tuple(np.sort(target.free.positions(names)).tolist())
        if callable(step):
            built.append(Block("proposal", positions, conditional_proposal(problem, names, step)))
        elif isinstance(step, str) and step in KERNELS:
            built.append(Block(step, positions))
        else:
            raise ValueError(
                f"The step of {list(names)} must be 'metropolis', 'hmc', 'nuts' or a function that "
                f"returns a distribution, but is {step!r}."
            )
    request = request.checked(target)
    return sample(key, problem, [request.plan("gibbs", target, tuple(built))], request)
