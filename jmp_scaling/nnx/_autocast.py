"""`autocast` for functions of NNX objects.

The objects' variables become array arguments of a pure function, which the core `autocast`
transforms. The variables that the function changed are then written back to the objects.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from flax import nnx

from jmp_scaling._autocast import transform
from jmp_scaling._autocast.containers import call_checking_containers, has_tracers
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.quantized import has_quantized
from jmp_scaling._base.checks import as_scale, check_callable
from jmp_scaling._base.tree import PyTree
from jmp_scaling._policy import PolicyLike
from jmp_scaling.nnx._graph import (
    array_ids,
    check_graph,
    handed_back,
    is_object,
    put_objects,
    take_objects,
)


def autocast(
    fn: Callable[..., PyTree], policy: PolicyLike, *, loss_scale: float = 1.0, **options: Any
) -> Callable[..., PyTree]:
    """Applies `jmp_scaling.autocast` to a function that takes NNX objects, or to a module.

    Changes to their variables, such as statistics and random streams, reach the originals.

    Args:
        fn: A function, a module, or a method of one.
        policy: As for `jmp_scaling.autocast`.
        loss_scale: As for `jmp_scaling.autocast`.
        **options: Any option of `jmp_scaling.autocast`. Rules see the paths within each module.
    """
    check_callable(fn)
    settings, scale = Options.create(policy, **options), as_scale(loss_scale, "loss_scale")
    # A bound method hides its module, so call it as `function(module, ...)`.
    target = (
        (fn.__func__, fn.__self__) if inspect.ismethod(fn) and is_object(fn.__self__) else (fn,)
    )

    @functools.wraps(fn, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if not settings.enabled and not has_quantized((target, args, kwargs)):
            return transform.autocast_with(fn, settings)(*args, **kwargs)
        objects, (callee, args, kwargs) = take_objects((target, args, kwargs))
        graphdef, state = nnx.split(objects)
        graphdefs, is_traced = [], has_tracers((state, args, kwargs))
        # These may be shown in float32, so writing one back could change how it is stored.
        weights = {
            p for p, v in nnx.to_flat_state(state) if isinstance(v, nnx.Param) or has_quantized(v)
        }

        def pure(*parts: PyTree, **kwargs: PyTree) -> PyTree:
            """Takes each object's state, then the arguments. Also returns changed variables."""

            def run(variables: nnx.State) -> tuple[PyTree, PyTree]:
                copies = nnx.merge(graphdef, variables, copy=True)
                call, args, named = put_objects(copies, (callee, parts[len(state) :], kwargs))
                result = call_checking_containers(call[0], (*call[1:], *args), named, is_traced)
                return result, copies

            variables = nnx.State(dict(zip(state, parts, strict=False)))
            before = dict(array_ids(variables))
            result, copies = run(variables)
            new_graphdef, after = nnx.split(copies)
            graphdefs.append(new_graphdef)
            unchanged = {path for path, leaves in array_ids(after) if before.get(path) == leaves}
            unchanged |= handed_back(lambda x: nnx.state(run(x)[1]), variables, weights - unchanged)
            return result, nnx.filter_state(after, lambda path, _: path not in unchanged)

        cast = transform.autocast_with(pure, settings, loss_scale=scale)
        result, changes = cast(*state.values(), *args, **kwargs)
        # Adding variables is allowed. Check on a copy that nothing else has changed.
        if graphdefs[0] != graphdef:
            nnx.update(trial := nnx.clone(objects), changes)
            check_graph(nnx.graphdef(trial), graphdefs[0])
        nnx.update(objects, changes)
        return result

    return wrapped
