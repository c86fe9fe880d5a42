import jax
import jax.numpy as jnp
import numpy as np

import jmp_scaling as js

F16 = jnp.float16


def test_other_leaves_pass_through():
    float0 = np.zeros(2, jax.dtypes.float0)
    others = [
        jnp.arange(2),
        jnp.array(True),
        jnp.array(1j),
        jax.random.key(0),
        float0,
        len,
        0.5,
        "a",
    ]
    cast = js.cast_floating([*others, np.ones(2)], F16)
    assert all(a is b for a, b in zip(cast[:-1], others, strict=True))
    assert cast[-1].dtype == F16
