"""PyTorch modules as pure JAX functions, through torchax, in `train()` mode too."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scaling._base.extras import needs
from jmp_scaling._base.tree import PyTree

with (
    needs("torch", "torch", "jmp_scaling.torchax"),
    needs("torchax", "torch", "jmp_scaling.torchax"),
):
    import torch
    import torchax

__all__ = ["extract"]

Arrays: TypeAlias = dict[str, jax.Array]


def extract(module: Any) -> tuple[Arrays, Arrays, Callable[..., tuple[PyTree, Arrays]]]:
    """Returns a PyTorch module's parameters, its buffers, and a pure function that runs it.

    `torchax.extract_jax` drops the updates of batch norm's statistics, and under `jit` it draws
    the same dropout mask at every step. This function does neither.

    Args:
        module: A `torch.nn.Module`, which is not changed. Its mode at tracing counts.

    Returns:
        `(params, buffers, apply)`. `apply(params, buffers, key, *args, **kwargs)` returns the
        module's output and the new buffers. Give it a new random key at each step. Parameters with
        `requires_grad=False` are among the buffers, so they are not trained.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {module!r}.")
    env, tensors = torchax.default_env(), dict(module.named_parameters())
    params = {name: x.detach() for name, x in tensors.items() if x.requires_grad}
    buffers = {name: x for name, x in tensors.items() if not x.requires_grad}
    buffers.update(module.named_buffers())

    def as_jax(x: object) -> object:
        if isinstance(x, torch.Tensor):
            return env.t2j_copy(x)
        return jnp.asarray(x) if isinstance(x, np.ndarray) else x

    def apply(
        params: Arrays, buffers: Arrays, key: jax.Array, /, *args: PyTree, **kwargs: PyTree
    ) -> tuple[PyTree, Arrays]:
        given = jax.tree.map(as_jax, ({**params, **buffers}, args, kwargs))
        state, args, kwargs = env.j2t_iso(given)
        with env, env.override_property(prng=key), _RunningStatistics():
            out = torch.func.functional_call(module, state, args, kwargs)
        return env.t2j_iso((out, {name: state[name] for name in buffers}))

    return env.t2j_copy(params), env.t2j_copy(buffers), apply


class _RunningStatistics(torch.overrides.TorchFunctionMode):
    """Updates a norm's running mean and variance in place, as PyTorch does and torchax does not."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func not in (torch.nn.functional.batch_norm, torch.nn.functional.instance_norm):
            return func(*args, **(kwargs or {}))
        call = inspect.signature(func).bind(*args, **(kwargs or {}))
        call.apply_defaults()
        given, is_batch_norm = call.arguments, func is torch.nn.functional.batch_norm
        mean, variance = given["running_mean"], given["running_var"]
        if mean is not None and given["training" if is_batch_norm else "use_input_stats"]:
            x = jax.lax.stop_gradient(given["input"].jax())
            axes = (0, *range(2, x.ndim)) if is_batch_norm else tuple(range(2, x.ndim))
            for running, new in (mean, x.mean(axes)), (variance, x.var(axes, ddof=1)):
                step = given["momentum"] * (new.reshape(-1, x.shape[1]).mean(0) - running.jax())
                running.add_(torchax.default_env().j2t_iso(step))
            given.update(running_mean=None, running_var=None)
        return func(*call.args, **call.kwargs)
