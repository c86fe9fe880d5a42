"""The layers that the rewrites look for, each in several spellings.

Each function appends lines to a `Program`, and returns the variable that holds its result.
"""

from typing import NamedTuple

MASKS = "padded", "holes", "left padded", "an empty row", "empty"


class Sizes(NamedTuple):
    batch: int
    length: int
    width: int


def stray_id(g, count):
    """An id that is out of range, or usually None."""
    return g.choose(None, None, None, count + 2, -1, -count - 2)


def weight(g, rows, columns, stack=()):
    kind = g.choose("plain", "plain", "plain", "plain", "transposed", "adapter", "quantized")
    if kind == "transposed":
        return f"{g.param(*stack, columns, rows, scale=round(rows**-0.5, 2))}.mT"
    if kind == "adapter":
        base = g.param(*stack, rows, columns, quantized=g.sometimes(4))
        update = g.let("update", f"{g.param(*stack, rows, 2)} @ {g.param(*stack, 2, columns)}")
        return g.let(
            "merged", g.choose("{} + {}", "{} + 0.5 * {}", "{} - {} / 2").format(base, update)
        )
    return g.param(*stack, rows, columns, quantized=kind == "quantized")


def dense(g, x, rows, columns):
    product = g.choose(
        *["{} @ {}"] * 10,
        "jnp.matmul({}, {}, precision='highest')",
        "({}.astype(jnp.bfloat16) @ {}.astype(jnp.bfloat16)).astype(jnp.float32)",
    )
    y = g.let("y", product.format(x, weight(g, rows, columns)))
    return g.let("y", f"{y} + {g.param(columns)}") if g.sometimes() else y


def embedding(g, sizes):
    batch, length, width = sizes
    kind = g.choose("features", "table", "cast table")
    if kind == "features":
        x = g.let("x", f"jnp.tanh({dense(g, g.data('normal', (batch, length, 8)), 8, width)})")
    else:
        table = weight(g, 11, width) + (".astype(jnp.bfloat16)" if kind == "cast table" else "")
        tokens = g.data("ids", (batch, length), 11, stray_id(g, 11))
        lookup = g.choose(
            "{}[{}]", "{}.at[{}].get(mode='clip')", "{}.at[{}].get(mode='fill', fill_value=0)"
        )
        x = g.let("x", f"3 * {lookup.format(table, tokens)}.astype(jnp.float32)")
    return g.let("x", f"{x} + {g.param(length, width, scale=0.5)}") if g.sometimes() else x


def norm(g, x, width):
    kind = g.choose("none", "standardize", "root mean square", "two moments")
    if kind == "none":
        return x
    if kind == "standardize":
        y = g.let("h", f"jax.nn.standardize({x})")
    else:
        variance = g.let("square", f"({x} * {x}).mean(-1, keepdims=True)")
        if kind == "two moments":
            mean = g.let("mean", f"{x}.mean(-1, keepdims=True)")
            variance, x = (
                g.let("variance", f"{variance} - {mean} ** 2"),
                g.let("h", f"{x} - {mean}"),
            )
        y = g.let("h", f"{x} * lax.rsqrt({variance} + 1e-2)")
    return g.let("h", f"{y} * {g.param(width, mean=1)}")


def residual(g, x, branch):
    return g.let(
        "x", g.choose("{0} + {1}", "{1} + {0}", "{0} + 0.5 * {1}", "{1}").format(x, branch)
    )


def mlp(g, x, sizes):
    h, hidden = norm(g, x, sizes.width), g.choose(32, 24, 19)
    up = dense(g, h, sizes.width, hidden)
    if g.sometimes():
        gate = g.let("gate", f"jax.nn.silu({dense(g, h, sizes.width, hidden)})")
        up = g.let("h", f"{gate} * {up}")
    else:
        up = g.let("h", f"{g.choose('jnp.tanh', 'jax.nn.gelu', 'jax.nn.relu')}({up})")
    return residual(g, x, dense(g, up, hidden, sizes.width))


def visible_keys(g, sizes):
    """A mask of queries by keys."""
    n = sizes.length
    fixed = g.choose(
        f"jnp.tri({n}, dtype=bool)",
        f"np.tril(np.ones(({n}, {n}), bool))",
        f"abs(jnp.arange({n})[:, None] - jnp.arange({n})) < 5",
        f"jnp.tri({n}, dtype=bool) & ~jnp.tri({n}, k=-6, dtype=bool)",
        f"sum(jnp.eye({n}, k=k) for k in range(-8, 2, 2)) > 0",
        f"jnp.tri({n}, k=-1, dtype=bool)",
    )
    kind = g.choose("fixed", "fixed", "padding", "both", "both sides", "packed")
    if kind == "fixed":
        return g.let("mask", fixed)
    if kind == "packed":
        segments = g.let("segments", f"jnp.cumsum(~{g.data('mask', sizes[:2], 'holes')}, 1) // 3")
        return g.let(
            "mask", f"({segments}[:, None, :, None] == {segments}[:, None, None]) & ({fixed})"
        )
    kept = g.data("mask", sizes[:2], g.choose(*MASKS))
    other = {"padding": "", "both": f" & ({fixed})", "both sides": f" & {kept}[:, None, :, None]"}
    return g.let("mask", f"{kept}[:, None, None]{other[kind]}")


def score_mod(g, scores, sizes, heads):
    kind, n = g.choose("where", "where", "added", "bias", "soft cap"), sizes.length
    if kind == "bias":
        shape = g.choose((heads, n, n), (heads, 1, n), (n, n))
        return g.let("scores", f"{scores} + {g.param(*shape, scale=0.5)}")
    if kind == "soft cap":
        return g.let("scores", f"5 * jnp.tanh({scores} / 5)")
    mask, fill = visible_keys(g, sizes), g.choose("-1e9", "-1e30", "np.finfo('f').min", "-np.inf")
    if kind == "where":
        return g.let("scores", f"jnp.where({mask}, {scores}, {fill})")
    return g.let("scores", f"{scores} + {g.let('bias', f'jnp.where({mask}, 0.0, {fill})')}")


def softmax(g, scores):
    if not g.sometimes(3):
        return g.let("weights", f"jax.nn.softmax({scores})")
    largest = g.let("largest", f"{scores}.max(-1, keepdims=True)")
    exp = g.let("exp", f"jnp.exp({scores} - {g.choose('stop_gradient', '')}({largest}))")
    return g.let("weights", f"{exp} / {g.let('total', f'{exp}.sum(-1, keepdims=True)')}")


def attention(g, x, sizes):
    (_, n, width), h = sizes, norm(g, x, sizes.width)
    heads = g.choose(2, 1) if width % 2 == 0 else 1
    key_heads, features = g.choose(heads, 1), width // heads
    if key_heads == heads and g.sometimes():
        parts = g.let("qkv", f"jnp.split({dense(g, h, width, 3 * width)}, 3, -1)")
        q, k, v = (f"{parts}[{i}]" for i in range(3))
    else:
        q, k, v = (dense(g, h, width, count * features) for count in (heads, key_heads, key_heads))
    q, k, v = (g.let("heads", f"{z}.reshape(len({z}), {n}, -1, {features})") for z in (q, k, v))
    if key_heads != heads:
        k, v = (g.let("heads", f"jnp.repeat({z}, {heads}, 2)") for z in (k, v))
    casts_itself = g.sometimes(5)
    if casts_itself:
        q, k, v = (g.let("heads", f"{z}.astype(jnp.bfloat16)") for z in (q, k, v))
    product = g.choose(
        "jnp.einsum('bqhd,bkhd->bhqk', {}, {})", "{}.swapaxes(1, 2) @ {}.transpose(0, 2, 3, 1)"
    )
    scores = g.let("scores", f"{g.let('scores', product.format(q, k))} / {features**0.5:.2f}")
    for _ in range(g.choose(0, 1, 1, 1, 2)):
        scores = score_mod(g, scores, sizes, heads)
    weights = softmax(g, scores)
    if g.sometimes(8):
        kept = f"jax.random.bernoulli(jax.random.key(0), 0.9, {weights}.shape)"
        weights = g.let("weights", f"jnp.where({kept}, {weights} / 0.9, 0)")
    if casts_itself:
        weights = g.let("weights", f"{weights}.astype(jnp.bfloat16)")
    out = g.let("out", f"jnp.einsum('bhqk,bkhd->bqhd', {weights}, {v}).astype(jnp.float32)")
    return residual(g, x, dense(g, g.let("out", f"{out}.reshape(-1, {n}, {width})"), width, width))


def scanned_layers(g, x, sizes):
    """Two layers with stacked weights. An attention among them is passed its mask from outside."""
    width, layer = sizes.width, "x + jnp.tanh(x @ w[0]) @ w[1]"
    if g.sometimes():
        scores = (
            f"jnp.where({visible_keys(g, sizes)}, ((x @ w[0]) @ x.mT)[:, None] / {width}, -1e9)"
        )
        layer = f"x + (jax.nn.softmax({scores}) @ (x @ w[1])[:, None])[:, 0]"
    body = f"{g.choose('', 'jax.checkpoint', 'jax.checkpoint')}(lambda x, w: ({layer}, None))"
    stacks = ", ".join(weight(g, width, width, stack=(2,)) for _ in range(2))
    return g.let("x", f"lax.scan({body}, {x}, ({stacks}))[0]")


def conv_norm(g, x, channels):
    size = g.choose(3, 1)
    y = g.let("y", f"conv({x}, {g.param(size, size, channels, 8, scale=0.3 / size)})")
    kind = g.choose("standardize", "by hand", "none")
    if kind == "none":
        return g.let("y", f"{y} + {g.param(8)}")
    if kind == "standardize":
        y = g.let("y", f"jax.nn.standardize({y}, (0, 1, 2))")
    else:
        axes = g.choose((0, 1, 2), (1, 2))
        mean = g.let("mean", f"{y}.mean({axes}, keepdims=True)")
        variance = g.let("variance", f"{y}.var({axes}, keepdims=True) + 1e-2")
        centred = g.let("y", f"{y} - {mean}")
        y = g.let(
            "y", g.choose("{} * lax.rsqrt({})", "{} / jnp.sqrt({})").format(centred, variance)
        )
    return g.let("y", f"{g.let('y', f'{y} * {g.param(8, mean=1)}')} + {g.param(8)}")


def convnet(g, batch):
    """A stem, a pool and residual blocks. Returns each position's features, and their sizes."""
    size, activation = g.choose(8, 7), g.choose("jax.nn.relu", "jnp.tanh")
    x = g.let("x", f"{activation}({conv_norm(g, g.data('normal', (batch, size, size, 3)), 3)})")
    if g.sometimes():
        window, stride = g.choose((3, 2), (2, 2), (3, 1))
        steps = (1, window, window, 1), (1, stride, stride, 1)
        x = g.let("x", f"lax.reduce_window({x}, -jnp.inf, lax.max, *{steps}, 'SAME')")
        size = -(-size // stride)
    for _ in range(g.choose(0, 1, 1, 2)):
        h = g.let("h", f"{activation}({conv_norm(g, x, 8)})") if g.sometimes() else x
        x = g.let("x", f"{activation}({residual(g, x, conv_norm(g, h, 8))})")
    return g.let("x", f"{x}.reshape(len({x}), -1, 8)"), Sizes(batch, size * size, 8)
