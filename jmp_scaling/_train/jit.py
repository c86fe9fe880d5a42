"""`jax.jit` for a step whose state and arguments may hold leaves that are not arrays."""

from collections.abc import Callable
from typing import Any

import jax

from jmp_scaling._train.arguments import NUMBERS, Arguments, unwrap, wrap
from jmp_scaling._train.frozen import Filter, Frozen, partition
from jmp_scaling._train.scale_check import ScaleCheck
from jmp_scaling._train.trainer import TrainState


class JittedStep:
    """A jitted train step, with `lower` and `trace` like any other jitted function.

    Strings, functions and booleans are static, and so are numbers in the parameters and the result,
    such as an Equinox model's settings. Other numbers are traced. What `lower` compiles takes the
    state as one argument, and so donates the frozen parameters too.
    """

    def __init__(
        self, fn: Callable[..., Any], find_frozen: Filter, donate: bool, scale_check: ScaleCheck
    ) -> None:
        self._returns_static, self._find_frozen = False, find_frozen
        self._arguments, self._scale_check = Arguments(), scale_check

        def whole(state: TrainState, /, *args: Any, **kwargs: Any) -> Any:
            state, args, kwargs = unwrap((state, args, kwargs))
            trained, frozen = partition(state.params, find_frozen(state.params))
            state, metrics = fn(state._replace(params=trained), frozen, args, kwargs)
            return wrapped((state._replace(params=frozen.merged(state.params)), metrics))

        # Frozen arrays are the user's, so they must not be donated, and to return them is to copy.
        def apart(state: TrainState, layout: Any, leaves: Any, /, *args: Any, **kwargs: Any) -> Any:
            state, args, kwargs = unwrap((state, args, kwargs))
            return wrapped(fn(state, Frozen(unwrap(layout), leaves), args, kwargs))

        def wrapped(result: Any) -> Any:
            returned = wrap(result)
            self._returns_static |= returned is not result
            return returned

        whole.__name__ = apart.__name__ = self.__name__ = "step"
        self._whole, self._apart = (
            jax.jit(f, donate_argnums=0 if donate else ()) for f in (whole, apart)
        )

    def __call__(self, state: TrainState, /, *args: Any, **kwargs: Any) -> Any:
        indices = self._find_frozen(_checked(state).params)
        jitted: Any = self._whole
        if indices:
            trained, frozen = partition(state.params, indices)
            state = state._replace(params=trained)

            def jitted(state: TrainState, /, *args: Any, **kwargs: Any) -> Any:
                return self._apart(state, wrap(frozen.treedef), frozen.leaves, *args, **kwargs)

        result = self._apply(jitted, state, args, kwargs)
        self._scale_check.trust(result[0].opt_state)
        state, metrics = unwrap(result) if self._returns_static else result
        return state._replace(params=frozen.merged(state.params)) if indices else state, metrics

    def lower(self, state: TrainState, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self._apply(self._whole.lower, _checked(state), args, kwargs)

    def trace(self, state: TrainState, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self._apply(self._whole.trace, _checked(state), args, kwargs)

    def _apply(self, fn: Callable[..., Any], state: TrainState, args: Any, kwargs: Any) -> Any:
        self._scale_check.check(state.opt_state)
        # A learning rate that was set as a Python float would otherwise compile for each value.
        state = TrainState(
            state.step, wrap(state.params), wrap(state.opt_state, *NUMBERS), wrap(state.model_state)
        )
        return self._arguments.call(lambda args, kwargs: fn(state, *args, **kwargs), args, kwargs)


def _checked(state: Any) -> TrainState:
    if not isinstance(state, TrainState):
        raise TypeError(
            f"step needs a TrainState, not a {type(state).__name__}. Get one from init(params)."
        )
    return state
