"""`jax.jit` for a step whose state and arguments may hold leaves that are not arrays."""

from collections.abc import Callable
from typing import Any

import jax

from jmp_scaling._train.arguments import NUMBERS, Arguments, unwrap, wrap
from jmp_scaling._train.scale_check import ScaleCheck
from jmp_scaling._train.trainer import TrainState


class JittedStep:
    """A jitted train step, with `lower` and `trace` like any other jitted function.

    Strings, functions and booleans are static, and so are numbers in the parameters and the result,
    such as an Equinox model's settings. Other numbers are traced.
    """

    def __init__(self, fn: Callable[..., Any], donate: bool, scale_check: ScaleCheck) -> None:
        self._returns_static = False
        self._arguments, self._scale_check = Arguments(), scale_check

        def step(state: TrainState, /, *args: Any, **kwargs: Any) -> Any:
            state, args, kwargs = unwrap((state, args, kwargs))
            result = fn(state, *args, **kwargs)
            wrapped = wrap(result)
            self._returns_static |= wrapped is not result
            return wrapped

        self._jitted = jax.jit(step, donate_argnums=0 if donate else ())
        self.__name__ = "step"

    def __call__(self, state: TrainState, /, *args: Any, **kwargs: Any) -> Any:
        result = self._apply(self._jitted, state, args, kwargs)
        self._scale_check.trust(result[0].opt_state)
        return unwrap(result) if self._returns_static else result

    def lower(self, state: TrainState, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self._apply(self._jitted.lower, state, args, kwargs)

    def trace(self, state: TrainState, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self._apply(self._jitted.trace, state, args, kwargs)

    def _apply(self, fn: Callable[..., Any], state: TrainState, args: Any, kwargs: Any) -> Any:
        if not isinstance(state, TrainState):
            raise TypeError(
                f"step needs a TrainState, not a {type(state).__name__}. Get one from init(params)."
            )
        self._scale_check.check(state.opt_state)
        # A learning rate that was set as a Python float would otherwise compile for each value.
        state = TrainState(
            state.step, wrap(state.params), wrap(state.opt_state, *NUMBERS), wrap(state.model_state)
        )
        return self._arguments.call(lambda args, kwargs: fn(state, *args, **kwargs), args, kwargs)
