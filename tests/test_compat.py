"""`jmp_scaling.compat` against jmp itself."""

import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest
from flax import serialization
from orbax import checkpoint as ocp

from jmp_scaling import compat
from tests.helpers import bits

TREE = {"w": jnp.array([1.5, -300.0]), "half": jnp.ones(2, jnp.float16), "n": jnp.arange(2)}


def test_the_same_names():
    assert set(compat.__all__) == set(jmp.__all__)


@pytest.mark.parametrize("name", ["full", "half", "c=f16", "p=f32,c=bf16,o=f32"])
def test_policies(name):
    def behaviour(module):
        policy = module.get_policy(name)
        casts = (
            policy.cast_to_param,
            policy.cast_to_compute,
            policy.cast_to_output,
            module.cast_to_half,
            module.cast_to_full,
        )
        other = policy.with_output_dtype(jnp.float16)
        return (
            str(policy),
            str(other),
            policy.compute_dtype,
            module.half_dtype(),
            bits([cast(TREE) for cast in casts]),
        )

    assert behaviour(compat) == behaviour(jmp)
    assert compat.get_policy(name).compute_dtype(2).dtype == jmp.get_policy(name).compute_dtype


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.NoOpLossScale(),
        lambda m: m.StaticLossScale(2**10),
        lambda m: m.DynamicLossScale(jnp.float32(100), period=2, factor=3),
        lambda m: m.DynamicLossScale(jnp.float32(2**127), period=1),
    ],
)
def test_loss_scales(make):
    ours, theirs = make(compat), make(jmp)
    for finite in [1, 1, 1, 0, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 1]:
        ours, theirs = (scale.adjust(jnp.array(bool(finite))) for scale in (ours, theirs))
        assert ours.loss_scale == theirs.loss_scale
        assert bits((ours.scale(TREE), ours.unscale(TREE))) == bits(
            (theirs.scale(TREE), theirs.unscale(TREE))
        )


def test_helpers(run):
    bad = TREE | {"w": jnp.array([1, jnp.nan])}
    for tree in (TREE, bad):
        choose = lambda m, tree=tree: run(lambda t: m.select_tree(m.all_finite(t), t, TREE))(tree)
        assert bits(choose(compat)) == bits(choose(jmp))
    with pytest.raises(TypeError, match="boolean scalar"):
        compat.select_tree(jnp.ones(2), TREE, TREE)
    with pytest.warns(UserWarning, match="Expected floating type"):
        compat.DynamicLossScale(1024)


def test_the_floor_survives_jit():
    scale = compat.DynamicLossScale(jnp.float32(1024), min_loss_scale=np.float32(256))
    for _ in range(5):
        scale = jax.jit(lambda s: s.adjust(jnp.array(False)))(scale)
    assert scale.loss_scale == 256


def test_states_survive_saving(tmp_path):
    def states(value):
        value = jnp.float32(value)
        dynamic = compat.DynamicLossScale(value, jnp.int32(value), min_loss_scale=value / 2)
        return [compat.NoOpLossScale(), compat.StaticLossScale(value), dynamic]

    assert serialization.from_bytes(states(1), serialization.to_bytes(states(8))) == states(8)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", states(8))
        checkpointer.wait_until_finished()
        assert checkpointer.restore(tmp_path / "state", states(1)) == states(8)


def test_a_static_scale_needs_no_replicating_for_pmap():
    scaled = jax.pmap(lambda scale, x: scale.scale(x))(compat.StaticLossScale(128.0), jnp.ones(1))
    assert scaled.tolist() == [128]
