"""How a workload's state and batch are split over devices."""

import re
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

# Under "data" and "shard_map" only the batch is split. "fsdp" also splits each matrix's first large
# axis. "tensor" splits the heads, the hidden units and the vocabulary over pairs of devices.
Layout = Literal["one", "data", "shard_map", "fsdp", "tensor"]
CARDS = 8  # For a plan. A timing takes all the devices that there are.


def mesh_of(layout: Layout, devices: Sequence[jax.Device]) -> jax.sharding.Mesh:
    pairs = 2 if layout == "tensor" and len(devices) % 2 == 0 else 1
    used = devices[:1] if layout == "one" else devices
    return jax.sharding.Mesh(np.reshape(used, (-1, pairs)), ("data", "model"))


def shardings(layout: Layout, mesh: jax.sharding.Mesh, state: Any, batch: Any) -> tuple[Any, Any]:
    """Returns the shardings of a state's arrays and of a batch's."""

    def of_state(path: Any, x: Any) -> jax.NamedSharding:
        return jax.NamedSharding(mesh, _spec(layout, jax.tree_util.keystr(path), x.shape))

    by_rows = jax.NamedSharding(mesh, jax.P("data"))
    return jax.tree.map_with_path(of_state, state), jax.tree.map(lambda _: by_rows, batch)


def _spec(layout: Layout, path: str, shape: Sequence[int]) -> jax.P:
    large = [axis for axis, size in enumerate(shape) if size >= 128 and size % CARDS == 0]
    if layout not in ("fsdp", "tensor") or len(large) < 2:
        return jax.P()
    if layout == "fsdp":
        return jax.P(*[None] * large[0], "data")
    is_by_rows = re.search(r"'(embed|wte|o|out|down)'", path)
    return jax.P(*[None] * large[0 if is_by_rows else 1], "model")
