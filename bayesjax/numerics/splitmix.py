"""SplitMix64 as a JAX key type, for the inner loops of samplers.

A NUTS step hashes keys several times. With Threefry that takes half of both the compilation and
the run of a small model. The mixing function is that of Steele, Lea and Flood, "Fast splittable
pseudorandom number generators" (2014), with Stafford's constants.
"""

import math

import jax
import jax.extend.random
import numpy as np

from ..tracing.inputs import Array, namespace

_U = np.uint64
_GOLDEN = _U(0x9E3779B97F4A7C15)


def mix(z: Array) -> Array:
    """A bijection of 64-bit words in which every input bit affects every output bit."""
    z = (z ^ (z >> _U(30))) * _U(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> _U(27))) * _U(0x94D049BB133111EB)
    return z ^ (z >> _U(31))


def hash_each(values: Array, seed: Array = _GOLDEN) -> Array:
    """A 64-bit hash of each number, by its value as a float."""
    xp = namespace(values, seed)
    values = xp.asarray(values, np.float64)
    values = xp.where(values == 0, 0.0, values if xp is np else jax.lax.stop_gradient(values))
    with np.errstate(over="ignore"):
        return mix(values.view(_U) + seed)


def _words(key: Array, use: int, counter: Array) -> Array:
    # Splitting, folding in and drawing each read their own stretch of the key's stream.
    state = (key[0].astype(_U) << _U(32)) | key[1].astype(_U)
    return mix(state + _GOLDEN * (counter.astype(_U) + _U(use << 60)))


def _as_key(words: Array) -> Array:
    return (words[..., None] >> np.array([32, 0], _U).reshape(*[1] * words.ndim, 2)).astype("u4")


def _counter(shape: tuple[int, ...]) -> Array:
    return jax.lax.iota(_U, math.prod(shape)).reshape(shape)


_SPLITMIX = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _as_key(mix(seed.astype(_U))),
    split=lambda key, shape: _as_key(_words(key, 1, _counter(shape))),
    fold_in=lambda key, data: _as_key(_words(key, 2, data)),
    random_bits=lambda key, bits, shape: _words(key, 3, _counter(shape)).astype(f"uint{bits}"),
    name="splitmix64",
    tag="smx",
)


def fast_key(key_data: Array) -> jax.Array:
    """A SplitMix key determined by the raw words of a key of any kind."""
    key = jax.random.key(0, impl=_SPLITMIX)  # type: ignore[arg-type]
    for word in key_data:
        key = jax.random.fold_in(key, word)
    return key
