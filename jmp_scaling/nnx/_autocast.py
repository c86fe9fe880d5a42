"""Autocast for functions of NNX objects."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from flax import nnx

from jmp_scaling._autocast import transform
from jmp_scaling._autocast.options import Options
from jmp_scaling._base.checks import check_callable
from jmp_scaling._policy import PolicyLike
from jmp_scaling.nnx._graph import (
    check_graph,
    identities,
    is_object,
    put_objects,
    take_objects,
)


def autocast(fn: Callable[..., Any], policy: PolicyLike, **options: Any) -> Callable[..., Any]:
    """`jmp_scaling.autocast` for a function that takes NNX objects, or for a module itself.

    Changes to their variables, such as statistics and random streams, reach the originals.

    Args:
        fn: A function, a module, or a method of one.
        policy: As for `jmp_scaling.autocast`.
        **options: Any of those of `jmp_scaling.autocast`. Rules see the paths within each module.
    """
    check_callable(fn)
    settings = Options.create(policy, **options)
    if not settings.enabled:
        return transform.autocast_with(fn, settings)
    is_method = inspect.ismethod(fn) and is_object(fn.__self__)
    target: Any = (fn.__func__, fn.__self__) if is_method else (fn,)  # type: ignore[attr-defined]

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        objects, (head, args, kwargs) = take_objects((target, args, kwargs))
        graphdef, state = nnx.split(objects)
        graphdefs = []

        def pure(*parts: Any, **kwargs: Any) -> Any:
            own = nnx.State(dict(zip(state, parts, strict=False)))
            copies = nnx.merge(graphdef, own, copy=True)
            before = dict(identities(own))
            call, args, kwargs = put_objects(copies, (head, parts[len(state) :], kwargs))
            result = call[0](*call[1:], *args, **kwargs)
            new_graphdef, after = nnx.split(copies)
            graphdefs.append(new_graphdef)
            same = {path for path, leaves in identities(after) if before.get(path) == leaves}
            return result, nnx.filter_state(after, lambda path, _: path not in same)

        cast = transform.autocast_with(pure, settings)
        result, changes = cast(*state.values(), *args, **kwargs)
        if graphdefs[0] != graphdef:  # New variables may account for that. Try them on a copy.
            nnx.update(trial := nnx.clone(objects), changes)
            check_graph(nnx.graphdef(trial), graphdefs[0])
        nnx.update(objects, changes)
        return result

    return wrapped
