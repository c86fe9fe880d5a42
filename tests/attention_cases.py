"""Seeded random attentions on meshes. The same ones are compiled with cuDNN and run on its twin."""

import random
from typing import NamedTuple

import jax
import numpy as np

from tests.attention_checks import BF16, F16
from tests.helpers import normal
from tests.spellings import BY_KEY, PRODUCTS, TREATMENTS, extras

MASKS = TREATMENTS | {name: treatment for name, (treatment, _) in BY_KEY.items()}


class Case(NamedTuple):
    mask: str
    product: str
    policy: str
    mode: str  # "Auto", "Explicit" or "shard_map".
    shards: tuple[int, int]  # Of the batch and of the heads.
    batch: int
    rows: int
    keys: int
    kv_heads: int
    group: int
    features: int
    value_features: int

    def __str__(self):
        return "-".join(map(str, self))

    def mesh(self, devices):
        kind = jax.sharding.AxisType["Explicit" if self.mode == "Explicit" else "Auto"]
        grid = np.reshape(devices[: self.shards[0] * self.shards[1]], self.shards)
        return jax.sharding.Mesh(grid, ("b", "h"), (kind, kind))

    def arguments(self):
        q = normal(0, self.batch, self.rows, self.kv_heads * self.group, self.features)
        k = normal(1, self.batch, self.keys, self.kv_heads, self.features)
        v = normal(2, *k.shape[:3], self.value_features)
        return q * (8 / self.features) ** 0.5, k, v, extras(q, k)

    def specs(self):
        b, h = (axis if n > 1 else None for axis, n in zip("bh", self.shards, strict=True))
        by_example = dict.fromkeys(["lengths", "kept", "added"], jax.P(b))
        return *[jax.P(b, None, h)] * 3, by_example | {"bias": jax.P(None, h)}

    def function(self, mesh):
        def attend(q, k, v, e):
            return PRODUCTS[self.product](q, k, v, lambda s: MASKS[self.mask](s, e))

        if self.mode != "shard_map":
            return attend
        return jax.shard_map(attend, mesh=mesh, in_specs=self.specs(), out_specs=self.specs()[0])


def draw(seed):
    rng = random.Random(seed)
    mask, mode = rng.choice(list(MASKS)), rng.choice(["Auto", "Explicit", "shard_map"])
    shards = rng.choice([(1, 1), (2, 1), (1, 2), (2, 2), (4, 1)])
    rows, features = rng.randint(16, 150), rng.choice([8, 20, 32, 64, 80, 128])
    return Case(
        mask=mask,
        # On an Explicit mesh, JAX itself refuses the others' `repeat` along a sharded axis.
        product="grouped" if mode == "Explicit" else rng.choice(list(PRODUCTS)),
        policy=rng.choice([BF16, F16]),
        mode=mode,
        shards=shards,
        batch=shards[0] * rng.randint(1, 3),
        rows=rows,
        keys=rows + rng.choice([0, 0, rng.randint(1, 40)]),
        kv_heads=shards[1] * rng.randint(1, 3),
        group=rng.choice([1, 1, 2, 3]),
        features=features,
        value_features=rng.choice([features, features, 16]),
    )


CASES = [draw(seed) for seed in range(20)]
