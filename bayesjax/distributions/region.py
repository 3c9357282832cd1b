"""Credible regions: unions of intervals, batched like the distributions that they come from."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..tracing.inputs import Array, ArrayLike, as_float, is_traced, namespace, on_host


class Region(eqx.Module):
    """A union of closed intervals. Unpacks as `lower, upper = region` if it is one interval.

    Attributes:
        pieces: Shape (..., k, 2): the intervals in order, padded with NaN.
        level: For a highest-density region, the least density in it; else NaN.
    """

    pieces: Array
    level: Array

    @property
    def lower(self) -> Array:
        """The lower end of the first piece."""
        return on_host(self.pieces)[..., 0, 0]

    @property
    def upper(self) -> Array:
        """The upper end of the last piece."""
        ends = on_host(self.pieces)[..., 1]
        xp = namespace(ends)
        last = xp.max(xp.where(xp.isnan(ends), -np.inf, ends), -1)
        return xp.where(xp.isnan(ends[..., 0]), np.nan, last)[()]

    @property
    def count(self) -> Array:
        """The number of pieces."""
        starts = on_host(self.pieces)[..., 0]
        return (starts == starts).sum(-1)

    @property
    def width(self) -> Array:
        """The total length of the pieces, without the gaps."""
        pieces = on_host(self.pieces)
        total = namespace(pieces).nansum(pieces[..., 1] - pieces[..., 0], -1)
        return namespace(pieces).where(self.count == 0, np.nan, total)[()]

    def contains(self, x: ArrayLike) -> Array:
        """Whether `x`, which broadcasts against the batch, lies in some piece."""
        x, pieces = on_host(as_float(x, "x"))[..., None], on_host(self.pieces)
        return ((pieces[..., 0] <= x) & (x <= pieces[..., 1])).any(-1)

    def __getitem__(self, index: Any) -> Region:
        index = index if isinstance(index, tuple) else (index,)
        rest = (slice(None),) * 2 if any(i is Ellipsis for i in index) else ()
        return Region(on_host(self.pieces)[(*index, *rest)], on_host(self.level)[index])

    def __iter__(self) -> Any:
        if not is_traced(self) and np.any(self.count > 1):
            raise ValueError(f"{self} has gaps. Read .pieces, or .lower and .upper for its ends.")
        return iter((self.lower, self.upper))

    def __repr__(self) -> str:
        if is_traced(self):
            return f"Region(pieces={self.pieces})"
        pieces = np.asarray(self.pieces)
        if pieces.ndim > 2:
            shown = [repr(self[i]) for i in range(min(len(pieces), 6))]
            return "(" + ", ".join(shown + ["..."] * (len(pieces) > 6)) + ")"
        return " ∪ ".join(_interval(*piece) for piece in pieces[: max(self.count, 1)])


def _interval(lower: float, upper: float) -> str:
    """Six digits, or more where the two ends would look alike."""
    size, width = max(abs(lower), abs(upper)), upper - lower
    digits = int(np.clip(np.log10(size / width) + 4, 6, 17)) if 0 < width < np.inf else 6
    return f"[{lower:.{digits}g}, {upper:.{digits}g}]"


def single(lower: Array, upper: Array, level: Array = jnp.nan) -> Region:
    """The region that is one interval."""
    lower, upper, level = jnp.broadcast_arrays(lower, upper, level)
    return Region(jnp.stack([lower, upper], -1)[..., None, :], level)


def union(starts: Array, ends: Array, used: Array, joined: Array, count: int) -> Array:
    """Up to `count` pieces from ordered intervals on the first axis.

    Only the `used` intervals count. `joined[i]` says that interval i + 1 touches interval i.
    """
    joined, no = joined & used[:-1] & used[1:], jnp.zeros_like(used[:1])
    opens = used & ~jnp.concatenate([no, joined])
    closes = used & ~jnp.concatenate([joined, no])
    number = jnp.cumsum(opens, 0)

    def piece(i: Array) -> Array:
        start = jnp.sum(jnp.where(opens & (number == i), starts, 0.0), 0)
        end = jnp.sum(jnp.where(closes & (number == i), ends, 0.0), 0)
        return jnp.where((number[-1] >= i)[..., None], jnp.stack([start, end], -1), jnp.nan)

    return jax.vmap(piece, out_axes=-2)(jnp.arange(1, count + 1))
