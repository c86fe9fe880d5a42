"""The loss, in the forms that optax's optimizers ask for as extra arguments. None is scaled."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jmp_scaling._base.norms import measure_scaled
from jmp_scaling._base.tree import PyTree, is_inexact_array, split
from jmp_scaling._scale.state import LossScaleState, unscale


@dataclasses.dataclass
class Objective:
    """One batch's loss, as a value and as a function of the weights.

    Attributes:
        loss: Its value at `params`.
        evaluate: From parameters to the loss, the model state, `aux` and the scaled gradients.
        params: The step's parameters.
        scale: The loss scale in those gradients.
        may_overflow: Whether the optimizer has taken a gradient that it will not check itself.
    """

    loss: jax.Array
    evaluate: Callable[[PyTree], PyTree]
    params: PyTree
    scale: LossScaleState
    may_overflow: bool = False

    def extra_args(self) -> dict[str, object]:
        """Returns what line searches ask for, and `sam` (`grad_fn`) and `sophia` (`obj_fn`)."""
        return {
            "value": self.loss,
            "value_fn": lambda weights: self._value(weights),  # optax inspects its signature.
            "grad_fn": self._grad_fn,
            "obj_fn": self._obj_fn,
        }

    def _value_and_grad(self, weights: PyTree) -> tuple[jax.Array, PyTree]:
        _, rebuild = split(self.params, is_inexact_array)
        loss, _, _, grads = self.evaluate(rebuild(jax.tree.leaves(weights)))
        return loss, unscale(grads, self.scale)

    def _value(self, weights: PyTree) -> jax.Array:
        """Returns the loss. Its derivative is taken with the loss scale, so it cannot underflow."""
        value = jax.custom_jvp(lambda weights: self._value_and_grad(weights)[0])

        @value.defjvp
        def derivative(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, PyTree]:
            loss, grads = self._value_and_grad(primals)
            pairs = zip(jax.tree.leaves(grads), jax.tree.leaves(tangents), strict=True)
            return loss, sum(jnp.sum(g * t).real.astype(loss.dtype) for g, t in pairs)

        return value(weights)

    def _grad_fn(self, weights: PyTree, _: int) -> PyTree:
        self.may_overflow = True
        grads = self._value_and_grad(weights)[1]
        # The step sees an overflow in the new weights. Clipping would hide an inf, but not a NaN.
        is_finite = jnp.isfinite(measure_scaled(grads, None).root)
        return jax.tree.map(lambda g: jnp.where(is_finite, g, jnp.nan), grads)

    def _obj_fn(self, weights: PyTree) -> jax.Array:
        self.may_overflow = True
        return self._value(weights)
