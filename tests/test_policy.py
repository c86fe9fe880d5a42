import dataclasses
import subprocess
import sys

import jax.numpy as jnp
import jmp
import numpy as np
import pytest

import jmp_scaling as js

F32, F16, BF16 = jnp.float32, jnp.float16, jnp.bfloat16


@pytest.mark.parametrize(
    "spec, expected",
    [
        ("float32", js.Policy(F32, F32, F32)),
        (" Mixed_Float16 ", js.Policy(F32, F16, F32)),
        ("mixed_bfloat16", js.Policy(F32, BF16, F32)),
        ("P = FP32, c = fp16, o=f32", js.Policy(F32, F16, F32)),
        (BF16, js.Policy(BF16, BF16, BF16)),
        (np.dtype("float16"), js.Policy(F16, F16, F16)),
        ("mixed_float8", js.Policy(F32, BF16, F32, js.Fp8Recipe())),
        ("FP8", js.Policy(F32, BF16, F32, js.Fp8Recipe())),
        ("c=bf16,o=f32,fp8=row:16", js.Policy(F32, BF16, F32, js.Fp8Recipe("row", 16))),
        (jmp.get_policy("c=f16"), js.Policy(F32, F16, F16)),
    ],
)
def test_specs_parse_and_print_back(spec, expected):
    policy = js.get_policy(spec)
    assert policy == expected == js.get_policy(str(policy)) == js.get_policy(policy)
    assert hash(policy) == hash(expected)


@pytest.mark.parametrize(
    "spec",
    ["bf16", "half", "full", "f64", "c=f16", "p=f16,c=bf16", "params=f32,compute=half,output=f32"],
)
def test_jmp_strings_keep_their_meaning(spec):
    assert dataclasses.astuple(js.get_policy(spec))[:3] == dataclasses.astuple(jmp.get_policy(spec))


@pytest.mark.parametrize(
    "spec", ["", "mixed", "int8", "x=f16", "c=f16,c=f32", "c=f16,", "fp8=block"]
)
def test_unknown_strings_list_the_choices(spec):
    with pytest.raises(ValueError, match="Unknown policy.*mixed_float16"):
        js.get_policy(spec)


@pytest.mark.parametrize(
    "build",
    [
        lambda: js.get_policy(None),
        lambda: js.get_policy(jnp.int32),
        lambda: js.Policy(F32, jnp.complex64, F32),
        lambda: js.cast_floating([], jnp.int8),
    ],
)
def test_only_real_floating_dtypes(build):
    with pytest.raises(ValueError, match="real floating dtype"):
        build()


def test_bad_recipes():
    with pytest.raises(ValueError, match="'tensor' or 'row'"):
        js.Fp8Recipe("block")
    with pytest.raises(ValueError, match="min_dim"):
        js.Fp8Recipe(min_dim=-1)
    with pytest.raises(ValueError, match="Set it to bfloat16"):
        js.Policy(F32, F16, F32, js.Fp8Recipe())


def test_casts(run):
    policy = js.Policy(F32, F16, BF16)
    casts = policy.cast_to_param, policy.cast_to_compute, policy.cast_to_output
    assert [run(cast)({"w": jnp.ones(2, BF16)})["w"].dtype for cast in casts] == [F32, F16, BF16]
    assert policy.with_output_dtype(F16) == js.Policy(F32, F16, F16)
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.param_dtype = F16


def test_importing_touches_no_device_and_no_extra():
    program = (
        "import os, sys; os.environ['JAX_PLATFORMS'] = 'nonexistent'; import jmp_scaling;"
        "print({'flax', 'matplotlib', 'tqdm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
