"""`jax.jit` for a train step whose state and arguments may hold leaves that are not arrays.

`arguments.wrap` makes such leaves static on the way in, and `arguments.unwrap` restores them.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax

from jmp_scaling._base.quantized import is_quantized
from jmp_scaling._base.tree import PyTree, T, find_nodes, path_name
from jmp_scaling._optax.quantized import QuantizedState
from jmp_scaling._quantized.optimizer_state import check_restored
from jmp_scaling._quantized.restored import check_format
from jmp_scaling._train.arguments import NUMBERS, Arguments, unwrap, wrap
from jmp_scaling._train.frozen import Filter, Frozen, partition
from jmp_scaling._train.trainer import StepMetrics, TrainState


class JittedStep:
    """A jitted train step, with `lower` and `trace` like any other jitted function.

    Strings, functions and booleans are static, and so are numbers in the parameters and the result,
    such as an Equinox model's settings. Other numbers are traced. Frozen parameters are never
    donated.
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

        self._restored = RestoreCheck()
        merged_step.__name__ = split_step.__name__ = self.__name__ = "step"
        self._merged_step, self._split_step = (
            jax.jit(f, donate_argnums=0 if donate else ()) for f in (merged_step, split_step)
        )
        self._undonated_step = jax.jit(merged_step)

    def __call__(
        self, state: TrainState, /, *args: PyTree, **kwargs: PyTree
    ) -> tuple[TrainState, StepMetrics]:
        self._restored.check(_checked(state).step, state.params, state.opt_state)
        if self._find_frozen(state.params):
            state, metrics = self._run_split(self._split_step, state, *args, **kwargs)
        else:
            state, metrics = self._unwrap(self._call(self._merged_step, state, args, kwargs))
        self._restored.trust(state.step)
        return state, metrics

    def lower(self, state: TrainState, /, *args: PyTree, **kwargs: PyTree) -> Any:
        if not self._find_frozen(_checked(state).params):
            return self._call(self._merged_step.lower, state, args, kwargs)
        lowered, _ = self._call_split(self._split_step.lower, state, args, kwargs)
        return SplitStage(lowered, self._run_split)

    def trace(self, state: TrainState, /, *args: PyTree, **kwargs: PyTree) -> jax.stages.Traced:
        # `jax.export` calls this and needs the state as one argument, which `jit` can donate only
        # as a whole.
        has_frozen = self._find_frozen(_checked(state).params)
        jitted = self._undonated_step if has_frozen else self._merged_step
        return self._call(jitted.trace, state, args, kwargs)

    def _run_split(
        self, program: Callable[..., PyTree], state: TrainState, /, *args: PyTree, **kwargs: PyTree
    ) -> tuple[TrainState, StepMetrics]:
        """Runs the jitted or compiled `split_step`, and puts the frozen leaves back."""
        result, frozen = self._call_split(program, _checked(state), args, kwargs)
        state, metrics = self._unwrap(result)
        return state._replace(params=frozen.merged(state.params)), metrics

    def _call_split(
        self, fn: Callable[..., T], state: TrainState, args: PyTree, kwargs: PyTree
    ) -> tuple[T, Frozen]:
        """Calls `fn` with the arguments of `split_step`."""
        trained, frozen = partition(state.params, self._find_frozen(state.params))

        def call(state: TrainState, /, *args: PyTree, **kwargs: PyTree) -> T:
            return fn(state, wrap(frozen.treedef), frozen.leaves, *args, **kwargs)

        return self._call(call, state._replace(params=trained), args, kwargs), frozen

    def _unwrap(self, result: PyTree) -> tuple[TrainState, StepMetrics]:
        return unwrap(result) if self._returns_static else result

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


class SplitStage:
    """A lowered or compiled step. It has the attributes of JAX's object, which it wraps.

    Once compiled, it takes the same arguments as the step. `run(program, *args)` takes the frozen
    parameters out of them, and calls the program.
    """

    def __init__(
        self, stage: jax.stages.Lowered | jax.stages.Compiled, run: Callable[..., PyTree]
    ) -> None:
        self._stage: Any = stage
        self._run = run

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stage"), name)

    def compile(self, *args: Any, **kwargs: Any) -> "SplitStage":
        return SplitStage(self._stage.compile(*args, **kwargs), self._run)

    @property
    def compiled(self) -> jax.stages.Compiled:
        """JAX's own object, under the name that NNX's wrapper gives it."""
        return getattr(self._stage, "compiled", self._stage)

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._run(self._stage, *args, **kwargs)


class RestoreCheck:
    """Checks the quantized arrays of a state that may have been restored in another format.

    It passes over the states that the step produced, so a running loop never waits for it. A state
    is recognized by the array that holds its step count.
    """

    def __init__(self) -> None:
        self._trusted = weakref.WeakValueDictionary[int, jax.Array]()

    def trust(self, count: object) -> None:
        if isinstance(count, jax.Array):
            self._trusted[id(count)] = count

    def check(self, count: object, params: PyTree, opt_state: PyTree) -> None:
        if id(count) in self._trusted:
            return
        for path, node in jax.tree.leaves_with_path(params, is_leaf=is_quantized):
            if is_quantized(node):
                check_format(node, f"The Quantized {path_name(path)!r}")
        for state in find_nodes(opt_state, QuantizedState):
            check_restored(state)
        self.trust(count)
