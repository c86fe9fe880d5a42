"""Small float32 models that a plain cast gets wrong.

Each takes `dense`, the matmul that a careful engineer would run in 16 bits. Every other product is
written with `@` or `einsum`, and such an engineer would leave it in float32.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax, nn

BF16, F16 = "bfloat16", "float16"


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def squares(names, n, gain=1):
    return {name: gain * normal(i, n, n) / np.float32(n**0.5) for i, name in enumerate(names)}


def rms(x):
    return x / ((x * x).mean(-1, keepdims=True) + 1e-6) ** 0.5


def delta_rule(dense, w, x, chunk=64):
    """A chunked delta rule, which inverts a triangular matrix by repeated squaring."""
    q, k, v = (dense(x, w[n]).reshape(-1, chunk, 2, 64).swapaxes(1, 2) for n in "qkv")
    q, k = (rms(nn.silu(z)) / 8 for z in (q, k))
    power = jnp.tril(0.7 * k @ k.mT, -1)
    inverse = jnp.eye(chunk) - power
    for _ in range(5):
        power = power @ power
        inverse += inverse @ power

    def step(state, chunk):
        q, k, v, inverse = chunk
        new = inverse @ (0.7 * (v - k @ state))
        return state + k.mT @ new, q @ state + jnp.tril(q @ k.mT) @ new

    out = lax.scan(step, jnp.zeros((2, 64, 64)), (q, k, v, inverse))[1]
    return dense(out.swapaxes(1, 2).reshape(x.shape), w["o"])


def state_space(dense, w, x):
    """A linear recurrence whose state changes by 1% a step."""
    step = lambda h, u: (h @ w["A"] + u,) * 2
    return dense(lax.scan(step, jnp.zeros(x.shape[1:]), dense(x, w["B"]))[1], w["C"])


def gated_state_space(dense, w, x):
    """The same with a gate that depends on the input, in a `fori_loop` that carries the weight."""
    u, gate = dense(x, w["B"]), nn.sigmoid(8 + dense(x, w["C"]))
    step = lambda t, carry: (gate[t] * (carry[0] @ carry[1]) + u[t], carry[1])
    return dense(lax.fori_loop(0, len(x), step, (jnp.zeros(x.shape[1:]), w["A"]))[0], w["C"])


def unrolled_state_space(dense, w, x):
    h, *inputs = dense(x, w["B"])
    for u in inputs:
        h = h @ w["A"] + u
    return dense(h, w["C"])


def linear_attention(dense, w, x):
    q, k, v = (dense(x, w[n]).reshape(len(x), -1, 32) for n in "qkv")
    q, k = nn.relu(q), nn.relu(k)
    out = jnp.einsum("thd,hde->the", q, jnp.einsum("thd,the->hde", k, v))
    out /= jnp.einsum("thd,hd->th", q, k.sum(0))[..., None] + 1e-6
    return dense(out.reshape(x.shape), w["o"])


def random_feature_attention(dense, w, x):
    """Performer's. Its features are an `exp` that is summed, as in a softmax."""
    q, k, v = (dense(x, w[n]) for n in "qkv")
    q, k = (jnp.exp(dense(z / 3, w["f"])) for z in (q, k))
    return dense((q @ (k.T @ v)) / (q @ k.sum(0))[:, None], w["o"])


def gated_linear_attention(dense, w, x):
    """In chunks, with decays whose inverses are far beyond float16's range."""
    q, k, v, g = (dense(x, w[n]).reshape(-1, 32, 64) for n in "qkvg")
    decay = jnp.exp(jnp.cumsum(nn.log_sigmoid(g), 1))

    def step(state, chunk):
        q, k, v, decay = chunk
        out = (q * decay) @ state + jnp.tril((q * decay) @ (k / decay).T) @ v
        return decay[-1, :, None] * state + (k * decay[-1] / decay).T @ v, out

    out = lax.scan(step, jnp.zeros((64, 64)), (q, k, v, decay))[1]
    return dense(rms(out).reshape(x.shape), w["o"])


def mamba(dense, w, x):
    """A selective state space layer, in Mamba-2's dual form."""
    b, c, u = (nn.silu(dense(x, w[n])) for n in "qkv")
    steps = nn.softplus(dense(x, w["g"]).mean(-1) - 3)
    total = jnp.cumsum(-steps)
    decay = jnp.exp(jnp.where(jnp.tri(len(x), dtype=bool), total[:, None] - total, -jnp.inf))
    return dense(rms((c @ b.T * decay) @ (steps[:, None] * u)), w["o"])


def lstm(dense, w, x):
    def step(carry, x):
        h, c = carry
        i, f, g, o = (dense(x, w[a]) + dense(h, w[b]) for a, b in ("aA", "bB", "cC", "dD"))
        c = nn.sigmoid(f + 3) * c + nn.sigmoid(i) * jnp.tanh(g)
        return (h := nn.sigmoid(o) * jnp.tanh(c), c), h

    return dense(lax.scan(step, (jnp.zeros(x.shape[1:]),) * 2, x)[1], w["o"])


def gru(dense, w, x):
    def step(h, x):
        z, r = (nn.sigmoid(dense(x, w[a]) + dense(h, w[b])) for a, b in ("aA", "bB"))
        new = jnp.tanh(dense(x, w["c"]) + dense(r * h, w["C"]))
        return ((1 - z) * new + z * h,) * 2

    return dense(lax.scan(step, jnp.zeros(x.shape[1:]), x)[1], w["o"])


def neural_ode(dense, w, x):
    slope = lambda h: dense(jnp.tanh(dense(h, w["a"])), w["b"])
    midpoint = lambda h, _: (h + 0.01 * slope(h + 0.005 * slope(h)), None)
    return lax.scan(midpoint, x, length=200)[0]


def graph_network(dense, w, x):
    """Messages are summed at nodes of very different degrees, and edges are scored by products."""
    rng = np.random.default_rng(0)
    source, target = rng.integers(0, len(x), 4096), rng.zipf(1.3, 4096) % len(x)
    for a, b in ("aA", "bB"):
        messages = nn.relu(dense(x[source] + x[target], w[a]))
        x = x + dense(rms(jax.ops.segment_sum(messages, target, len(x))), w[b])
    return (x @ x.T) @ dense(x, w["o"])


def triangle_update(dense, w, pair):
    """AlphaFold's multiplicative update, whose sum over a chain's residues is large."""
    left, right = (nn.sigmoid(dense(pair, w[g])) * dense(pair, w[n]) for n, g in ("aA", "bB"))
    return dense(nn.standardize(jnp.einsum("ikc,jkc->ijc", left, right), axis=1), w["o"])


def outlier_channel(dense, w, x):
    """An MLP that writes values above 65504 into the residual stream, as pretrained ones do."""
    hidden = nn.gelu(dense(rms(x), w["gate"])) * dense(rms(x), w["up"])
    return dense(rms(x + dense(hidden, w["down"], wide=True)), w["head"])


def _with_outlier():
    w = squares(("gate", "up", "down", "head"), 128, 4)
    w["down"][:, 3] *= 1000
    return w


_SKEW = normal(5, 64, 64) / 8
_SLOW = squares("BC", 64) | {
    "A": np.float32(scipy.linalg.expm(0.01 * (_SKEW - _SKEW.T - 0.5 * np.eye(64))))
}
_GATES = squares("aAbBcCdDo", 32)

# The compute dtype, a limit on the relative error of the outputs, and the arguments.
MODELS = {
    delta_rule: (BF16, 0.03, squares("qkvo", 128), rms(normal(7, 128) / 2 + normal(8, 128, 128))),
    state_space: (BF16, 0.02, _SLOW, normal(3, 1024, 4, 64)),
    gated_state_space: (BF16, 0.02, _SLOW, normal(3, 512, 4, 64)),
    unrolled_state_space: (BF16, 0.01, _SLOW, normal(3, 24, 4, 64)),
    linear_attention: (
        F16,
        5e-3,
        squares("qkvo", 64, 2),
        rms(normal(7, 64) + normal(8, 16384, 64)),
    ),
    random_feature_attention: (
        F16,
        5e-3,
        squares("qkvfo", 64, 2),
        rms(normal(7, 64) + normal(8, 16384, 64)),
    ),
    gated_linear_attention: (F16, 5e-3, squares("qkvgo", 64), normal(0, 128, 64)),
    mamba: (BF16, 0.02, squares("qkvgo", 64, 2), normal(0, 256, 64)),
    lstm: (BF16, 0.02, _GATES, normal(0, 128, 4, 32)),
    gru: (BF16, 0.02, _GATES, normal(0, 128, 4, 32)),
    neural_ode: (BF16, 0.02, _GATES, normal(0, 16, 32)),
    graph_network: (F16, 5e-3, _GATES, 4 + 8 * normal(0, 256, 32)),
    triangle_update: (F16, 0.02, squares("aAbBo", 16, 8), 8 + normal(0, 64, 64, 16)),
    outlier_channel: (F16, 5e-3, _with_outlier(), normal(9, 128, 128)),
}
