"""`jax.jit` for a train step whose state and arguments may hold leaves that are not arrays.

`arguments.wrap` makes such leaves static on the way in, and `arguments.unwrap` restores them.
"""

from collections.abc import Callable

import jax

from jmp_scaling._base.tree import PyTree, T
from jmp_scaling._train.arguments import NUMBERS, Arguments, unwrap, wrap
from jmp_scaling._train.frozen import Filter, Frozen, partition
from jmp_scaling._train.trainer import StepMetrics, TrainState


class JittedStep:
    """A jitted train step, with `lower` and `trace` like any other jitted function.

    Strings, functions and booleans are static, and so are numbers in the parameters and the result,
    such as an Equinox model's settings. Other numbers are traced. What `lower` compiles takes the
    state as one argument, and so donates the frozen parameters too.
    """

    def __init__(
        self,
        fn: Callable[..., tuple[TrainState, StepMetrics]],
        find_frozen: Filter,
        donate: bool,
    ) -> None:
        self._returns_static, self._find_frozen = False, find_frozen
        self._arguments = Arguments()

        def merged_step(state: TrainState, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
            """Runs the step on a state that holds all parameters, frozen or not."""
            state, args, kwargs = unwrap((state, args, kwargs))
            trained, frozen = partition(state.params, find_frozen(state.params))
            state, metrics = fn(state._replace(params=trained), frozen, args, kwargs)
            return wrap_result((state._replace(params=frozen.merged(state.params)), metrics))

        def split_step(
            state: TrainState,
            treedef: PyTree,
            leaves: dict[int, jax.Array],
            /,
            *args: PyTree,
            **kwargs: PyTree,
        ) -> PyTree:
            """Takes the frozen `leaves` separately, so that they are neither donated nor returned.

            The user still owns those arrays, and returning them from `jit` would copy them.
            """
            state, args, kwargs = unwrap((state, args, kwargs))
            return wrap_result(fn(state, Frozen(unwrap(treedef), leaves), args, kwargs))

        def wrap_result(result: PyTree) -> PyTree:
            returned = wrap(result)
            self._returns_static |= returned is not result
            return returned

        merged_step.__name__ = split_step.__name__ = self.__name__ = "step"
        self._merged_step, self._split_step = (
            jax.jit(f, donate_argnums=0 if donate else ()) for f in (merged_step, split_step)
        )

    def __call__(
        self, state: TrainState, /, *args: PyTree, **kwargs: PyTree
    ) -> tuple[TrainState, StepMetrics]:
        indices = self._find_frozen(_checked(state).params)
        jitted: Callable[..., PyTree] = self._merged_step
        if indices:
            trained, frozen = partition(state.params, indices)
            state = state._replace(params=trained)

            def jitted(state: TrainState, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
                return self._split_step(state, wrap(frozen.treedef), frozen.leaves, *args, **kwargs)

        result = self._call(jitted, state, args, kwargs)
        state, metrics = unwrap(result) if self._returns_static else result
        return state._replace(params=frozen.merged(state.params)) if indices else state, metrics

    def lower(self, state: TrainState, /, *args: PyTree, **kwargs: PyTree) -> jax.stages.Lowered:
        return self._call(self._merged_step.lower, _checked(state), args, kwargs)

    def trace(self, state: TrainState, /, *args: PyTree, **kwargs: PyTree) -> jax.stages.Traced:
        return self._call(self._merged_step.trace, _checked(state), args, kwargs)

    def _call(self, fn: Callable[..., T], state: TrainState, args: PyTree, kwargs: PyTree) -> T:
        """Calls `fn` with every leaf that `jit` cannot trace made static."""
        # A learning rate that was set as a Python float would otherwise compile for each value.
        state = TrainState(
            state.step, wrap(state.params), wrap(state.opt_state, *NUMBERS), wrap(state.model_state)
        )
        return self._arguments.call(lambda args, kwargs: fn(state, *args, **kwargs), args, kwargs)


def _checked(state: object) -> TrainState:
    if not isinstance(state, TrainState):
        raise TypeError(
            f"step needs a TrainState, not a {type(state).__name__}. Get one from init(params)."
        )
    return state
