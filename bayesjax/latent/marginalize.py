"""`marginalize`: a model of some parameters, with the others integrated out."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.supports import is_whole_line
from ..models.binding import Binding, Layout, flatten
from ..models.data import Data
from ..models.model import AbstractModel, Landscape, Params
from ..models.priors import support_of
from ..tracing.inputs import UnknownNameError, as_size
from .conditional import Joint
from .integral import log_marginal
from .structure import MAX_BLOCK, find_structure

DEFAULT_NODES, MAX_NODES, MAX_GRID = 15, 100, 2000
# Above this many operations in one evaluation, a wide search for modes would take minutes.
_COSTLY = 10**5


class MarginalModel(AbstractModel):
    """A model whose latent values are integrated out. `bj.marginalize` makes one.

    Attributes:
        base: The model of all the parameters.
        latent: The names of those that are integrated.
        flat: Those of them that get a flat prior in place of their own, as in REML.
        nodes: Of the quadrature, or None for the default until the model is bound to data.
        joint: The traced density of `base`, once it is.
        improper: Likewise, the integrated parameters whose priors are improper.
        is_discrete: Likewise, whether the observations are counts; None if that is not known.
    """

    base: AbstractModel
    joint: Joint | None
    latent: tuple[str, ...] = eqx.field(static=True)
    flat: tuple[str, ...] = eqx.field(static=True)
    nodes: int | None = eqx.field(static=True)
    improper: tuple[str, ...] = eqx.field(static=True)
    is_discrete: bool | None = eqx.field(static=True)

    def __init__(
        self, base: AbstractModel, latent: list[str], nodes: int | None, flat: Iterable[str] = ()
    ) -> None:
        if not isinstance(base, AbstractModel):
            raise TypeError(f"marginalize takes a bj.Model or bj.LogDensity, not {base!r}.")
        if getattr(base, "blocks", ()):
            raise ValueError("Jeffreys' prior is that of the whole model, so it has no marginal.")
        if not latent:
            raise ValueError(f"names must have at least one of {list(base.names)}.")
        for name in latent:
            Layout(base.names, ()).require(name)
        if nodes is not None and as_size(nodes, "nodes") > MAX_NODES:
            raise ValueError(f"nodes can be at most {MAX_NODES}, but is {nodes}.")
        self.improper, self.is_discrete = (), None
        self.base, self.joint, self.nodes, self.flat = base, None, nodes, tuple(flat)
        self.latent = tuple(name for name in base.names if name in latent)
        kept = {k: x for k, x in zip(base.names, base.entries, strict=True) if k not in latent}
        self.names, self.entries = tuple(kept), tuple(kept.values())

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return self.base.functions

    @property
    def labels(self) -> Mapping[str, tuple[str, ...]]:
        return self.base.labels

    @property
    def notes(self) -> tuple[str, ...]:
        return self.base.notes

    @property
    def weights(self) -> jax.Array | None:
        return getattr(self.base, "weights", None)

    def encode(self, data: Any) -> Any:
        return self.base.encode(data)

    def landscape(self, with_prior: bool) -> Landscape:
        is_costly = self.joint is not None and self.joint.program.code.operations > _COSTLY
        return "costly" if is_costly else "unknown"

    def is_proper(self, entry: Any) -> bool | None:
        return self.base.is_proper(entry)

    def _check_entry(self, name: str, entry: Any) -> Any:
        return self.base._check_entry(name, entry)

    def unfold(self, choose: Callable[[str, Any], jax.Array], data: Data) -> tuple[Params, list]:
        try:
            return super().unfold(choose, data)
        except UnknownNameError as error:
            if (name := getattr(error.__cause__, "args", [None])[0]) not in self.latent:
                raise
            raise ValueError(
                f"The prior or support of a remaining parameter depends on {name!r}, which is "
                "integrated out. Integrate out that parameter too."
            ) from None

    def _log_joint(self, binding: Binding, theta: Params, free: Params) -> tuple[jax.Array, Any]:
        """The likelihood, with the priors and the Jacobians of the latent values alone; its law."""
        terms = []

        def choose(name: str, entry: Any) -> jax.Array:
            if name in theta:
                return theta[name]
            terms.append(support_of(entry).log_slope(free[name]))
            return support_of(entry).constrain(free[name])

        params, entries = self.base.unfold(choose, binding.data)
        every, law = self.base.terms(params, entries, binding.data)
        *priors, likelihood = every.values()
        counted = set(self.latent) - set(self.flat)
        terms += [x for name, x in zip(self.base.names, priors, strict=False) if name in counted]
        return sum(map(jnp.sum, terms), jnp.sum(likelihood)), law

    def bind(self, data: Any) -> Self:
        binding = Binding(self.base, data)
        supports = dict(zip(self.base.names, binding.supports, strict=True))
        outer = Layout(self.names, tuple(supports[name].shape for name in self.names))
        inner = Layout(self.latent, tuple(supports[name].free_shape for name in self.latent))
        if inner.size == 0:
            raise ValueError(f"{list(self.latent)} have no entries to integrate out.")
        bound = copy.copy(self)

        def log_joint(x: jax.Array) -> jax.Array:
            total, law = self._log_joint(binding, outer.split(x), inner.split(x[outer.size :]))
            vars(bound).update(is_discrete=None if law is None else law.is_discrete)
            return total

        program = binding.trace(log_joint, outer.size + inner.size, is_density=True)
        kinds = [is_whole_line(supports[name]) for name in self.latent]
        is_real = np.repeat(kinds, [supports[name].size for name in self.latent])
        joint = Joint(program, find_structure(program, inner.size), is_real)
        is_proper = dict(zip(self.base.names, binding.priors_are_proper, strict=True))
        improper = tuple(x for x in self.latent if is_proper[x] is False or x in self.flat)
        vars(bound).update(joint=joint, nodes=_choose_nodes(self.nodes, joint), improper=improper)
        return bound

    def terms(self, params: Params, entries: list, data: Data) -> tuple[dict[str, jax.Array], Any]:
        label = f"The integral over {list(self.latent)}, which needs them to have a mode,"
        integral = log_marginal(self.joint, flatten(params.values()), self.nodes)
        return self.log_priors(params, entries) | {label: integral}, None

    def __repr__(self) -> str:
        return f"MarginalModel({', '.join(self.names)}; without {', '.join(self.latent)})"


def _choose_nodes(nodes: int | None, joint: Joint) -> int:
    blocks = joint.structure.blocks
    if nodes is None:
        return DEFAULT_NODES if blocks is not None and blocks.size == 1 else 1
    if nodes > 1 and blocks is None:
        raise ValueError(
            f"nodes={nodes} needs latent values that fall into independent blocks of at most "
            f"{MAX_BLOCK}, by indices that are not traced. Use nodes=1, which is Laplace's method."
        )
    if blocks is not None and nodes**blocks.size > MAX_GRID:
        raise ValueError(
            f"nodes={nodes} makes {nodes**blocks.size:,} points for blocks of {blocks.size} latent "
            f"values, and the limit is {MAX_GRID:,}."
        )
    return nodes


def marginalize(
    model: AbstractModel, names: Iterable[str] | str, *, nodes: int | None = None
) -> MarginalModel:
    """The model of the other parameters, with those in `names` integrated out under their priors.

    The integral is Laplace's, on the unconstrained scale, and is exact where the model is Gaussian
    in those values. It uses the sparsity of their Hessian, which is read from the model's code.
    Any route takes the result, and is not `ok` if the error of the integral would move an estimate
    by half a standard error.

    Args:
        model: A `Model` or a `LogDensity`.
        names: Of the latent parameters.
        nodes: For adaptive Gauss-Hermite quadrature, along each axis of the independent blocks into
            which the latent values fall. By default 15 if each is a block by itself, and else 1,
            which is Laplace's method.

    >>> prior = {"sd": bj.HalfNormal(9), "u": lambda p: bj.Normal(jnp.zeros(2), p["sd"])}
    >>> model = bj.marginalize(bj.Model(prior, lambda p: bj.Normal(p["u"], 3)), ["u"])
    >>> print(f"{bj.mle(model, {'y': [-5, 5]}).params['sd']:.6f}")
    4.000000
    """
    names = [names] if isinstance(names, str) else list(names)
    if isinstance(model, MarginalModel):
        return MarginalModel(model.base, [*model.latent, *names], nodes, model.flat)
    return MarginalModel(model, names, nodes)
