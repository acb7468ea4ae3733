"""A function to time on one GPU, with the shapes of its arguments."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Filled:
    """An argument. Its numbers are random, since a card draws less power for zeros, and then runs faster."""

    shape: tuple[int, ...]
    dtype: Any
    scale: float = 1  # of a float; an integer is below it

    def make(self, key: jax.Array) -> jax.Array:
        if jnp.issubdtype(self.dtype, jnp.integer):
            return jax.random.randint(key, self.shape, 0, int(self.scale)).astype(self.dtype)
        return (self.scale * jax.random.normal(key, self.shape)).astype(self.dtype)


def bf16(*shape: int, scale: float = 1) -> Filled:
    return Filled(shape, jnp.bfloat16, scale)


def f32(*shape: int, scale: float = 1) -> Filled:
    return Filled(shape, jnp.float32, scale)


def indices(*shape: int, below: int) -> Filled:
    return Filled(shape, jnp.int32, below)


@dataclass
class Case:
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    carries: bool = False  # its result takes the place of its first argument, which is donated
    is_wide: bool = False  # it needs 64-bit types
    options: dict[str, Any] = field(default_factory=dict)  # for the compiler

    def shapes(self) -> tuple[Any, ...]:
        return jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), self.arguments)

    def make(self) -> tuple[Any, ...]:
        leaves, tree = jax.tree.flatten(self.arguments)
        keys = jax.random.split(jax.random.key(0, impl="rbg"), len(leaves))
        return tree.unflatten([leaf.make(key) for leaf, key in zip(leaves, keys, strict=True)])

    def jitted(self) -> Any:
        def named(*arguments: Any) -> Any:
            return self.function(*arguments)

        named.__name__ = named.__qualname__ = self.name
        return jax.jit(named, donate_argnums=(0,) if self.carries else (), compiler_options=self.options or None)
