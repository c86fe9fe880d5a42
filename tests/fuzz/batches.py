"""Draws losses, slices and device counts. A step must give the whole batch's gradient or refuse."""

import jax
import numpy as np
import optax
from hypothesis import strategies as st

import jmp_scaling as js
from tests.fuzz import disturbances, layers, losses, oracle
from tests.fuzz.source import Program

TOLERANCE = 1e-3

# Of `x`, which has the shape (rows, length, width), and of two square weights.
ROW_BY_ROW = [
    "jnp.einsum('bti,ij,jk->btk', {x}, {v}, {w})",
    "jnp.linalg.multi_dot([{x}.reshape(-1, len({v})), {v}, {w}]).reshape({x}.shape)",
    "lax.map(lambda row: jnp.tanh(row @ {v}), {x}, batch_size={size})",
    "lax.map(lambda row: row.cumsum(0) / 4, {x})",
    "js.microbatched(lambda w, x: x @ w, 1)({v}, {x})",
    "recurrent({x}, {v})",
    "jnp.concatenate([jnp.broadcast_to({v}[0], {x}[:, :1].shape), {x}[:, 1:]], 1)",
    "sum(jnp.split(jnp.tanh(jnp.concatenate([{x}, {x} @ {v}])), 2))",
    "{x}.at[:, 0].set({x}[:, -1] @ {v})",
    "jnp.fft.irfft(jnp.fft.rfft({x}, axis=1) / 2, {x}.shape[1], axis=1)",
    "by_experts({x}, jnp.stack([{v}, {w}, {v}.T]))",
]
ACROSS_ROWS = [
    "{x} + {x}.mean(0)",
    "{x} + jnp.roll({x}, 1, 0)",
    "{x} + {x}[::-1] / 2",
    "{x} + {x}[0]",
    "{x} / len({x})",
    "{x} + jnp.arange(len({x}))[:, None, None] / 8",
    "{x} * jax.nn.softmax({x}, 0)",
    "{x} / jnp.abs({x}).max()",
    "{x}.reshape({x}.shape[1], -1, {x}.shape[2]).swapaxes(0, 1)",
    "{x}.cumsum(0) / 4",
    "{x}[jnp.argsort({x}[:, 0, 0])]",
    "({x} if len({x}) > 2 else {x} @ {v})",
]
# Of the tokens' losses `e`, a mask `m` and a score `a` for each row, which come from the batch.
ORDINARY = [
    "{e}.mean()",
    "{e}.sum() / 50",
    "{e}.sum() / len({e})",
    "{e}.sum(1).mean()",
    "({e} * {m}).sum() / jnp.maximum({m}.sum(), 1)",
    "jnp.where({m}, {e}, 0).sum() / ({m}.sum() + 1e-6)",
    "{e}.mean(where={m})",
    "jnp.average({e}, weights={m} + 0.5)",
    "({e} * ({m} / {m}.sum())).sum()",
    "({e}.sum(1, where={m}) / jnp.maximum({m}.sum(1), 1)).mean()",
    "({e} + {e} ** 2 / len({e})).sum() / 50",
    "({e}.mean(1) * jax.nn.softmax({a})).sum()",
    "({e}.mean(1) * ({a} - {a}.mean()) / ({a}.std() + 1e-3)).mean()",
    "jax.ops.segment_sum({e}[:, 0], ({a} > 0).astype(int), 2) @ jnp.array([0.1, 0.3])",
    "jnp.vdot({e}, {m}) / jnp.count_nonzero({m})",
    "jax.nn.softplus({e}.mean(1) - {a}).mean()",
]
UNUSUAL = [
    "jnp.sqrt(({e} ** 2).mean())",
    "({e} * {m}).sum() / ({e}.sum() + {m}.sum())",
    "-jax.nn.log_softmax({e} @ {e}.T / 99).diagonal().mean()",
    "jax.nn.softplus(jnp.subtract(*jnp.split({e}.ravel(), 2))).mean()",
    "jax.nn.softplus({e}.ravel()[::2] - {e}.ravel()[1::2]).mean()",
    "{e}.ravel()[::3].mean()",
    "{e}[:, 0].sort()[len({e}) // 2 :].mean()",
    "lax.top_k({e}.ravel(), 4)[0].mean()",
    "{e}.mean(where={e} > 1)",
    "{e}.var()",
    "jnp.median({e})",
    "jnp.nan_to_num({e}.mean(where={m}))",
    "({e}[:, 0] * jnp.argsort(jnp.argsort({a}))).mean()",
    "({e}[:, 0] * ({a} > jnp.median({a}))).mean()",
    "({e}[:, 0] * {a} / jnp.abs({a}).max()).mean()",
    "{e}.sum() / len({e}) ** 0.5",
    "{e}[1:].mean()",
    "{e}.ravel()[{e}.size // 4 : -{e}.size // 4].mean()",
    "lax.cond({m}.any(), lambda: {e}.mean(where={m}), lambda: {e}.mean())",
    "{e}.mean() * stop_gradient({e}.mean())",
]


@st.composite
def programs(draw):
    g = Program(draw)
    slices, devices = g.choose((2, 1), (4, 1), (3, 1), (1, 2), (1, 4), (2, 2))
    sizes = layers.Sizes(slices * devices * g.choose(2, 1, 3), g.choose(6, 4), g.choose(8, 6))
    x, is_ordinary = layers.embedding(g, sizes), True
    for _ in range(g.choose(0, 1, 1, 2)):
        if g.sometimes(3):
            x = g.choose(layers.mlp, layers.attention, layers.scanned_layers)(g, x, sizes)
            continue
        formula = g.choose(*(ACROSS_ROWS if g.sometimes(5) else ROW_BY_ROW))
        is_ordinary &= formula in ROW_BY_ROW
        v, w = (g.param(sizes.width, sizes.width) for _ in range(2))
        x = g.let("x", formula.format(x=x, v=v, w=w, size=g.choose(2, 3, 5)))
    z = layers.dense(g, x, sizes.width, 7)
    e = losses.row_losses(g, z, g.data("ids", sizes[:2], 7), 7)
    for _ in range(g.choose(1, 1, 2)):
        formula = g.choose(*(UNUSUAL if g.sometimes(4) else ORDINARY))
        is_ordinary &= formula in ORDINARY
        m, a = g.data("mask", sizes[:2], g.choose(*layers.MASKS[:4])), g.data("normal", sizes[:1])
        g.terms.append(g.let("term", formula.format(e=e, m=m, a=a)))
    if g.sometimes(3):
        g.terms.append(g.let("decay", "0.01 * optax.tree.norm(p, squared=True)"))
    g.aux += [g.lines[disturbances.position(g)].writes[0]] if g.sometimes(3) else []
    for _ in range(g.choose(0, 0, 1, 2)):
        call = g.choose(*disturbances.CALLS, *disturbances.CUSTOM_RULES)
        is_ordinary &= call in ("jax.jit", "jax.checkpoint")
        disturbances.move_into_call(g, call, sizes.batch)
    g.settings = dict(slices=slices, devices=devices, check_vma=not g.sometimes(4))
    g.settings["is_ordinary"] = is_ordinary
    # Each slice would draw its own dropout, and round its own gradients.
    source = str(g).replace("key(0), 0.9", "key(0), 1.0")
    return source.replace("quantized(", "(").replace("bfloat16", "float32")


def check(source):
    """Returns the outcome. Raises if the step gives another loss or gradient than plain JAX."""
    return oracle.quickly(lambda: _check(oracle.load(source)))


def _check(program):
    settings, loss, params, batch = (program[x] for x in ("settings", "loss", "params", "batch"))

    def with_plain_jax(params, batch):
        value, grads = jax.value_and_grad(lambda p: loss(p, batch)[0])(params)
        return {"loss": value, "grads": grads}

    def with_a_step(params, batch):
        state, metrics = step(init(params), batch)
        return {"loss": metrics.loss, "grads": state.opt_state.inner_state[0].trace}

    options = dict(microbatches=settings["slices"], has_aux=True)
    options["axis_name"] = "data" if settings["devices"] > 1 else None
    init, step = js.make_train_step(loss, optax.sgd(1.0, momentum=0.9), "float32", **options)

    def on_devices(fn):
        mesh = jax.sharding.Mesh(jax.devices("cpu")[: settings["devices"]], ("data",))
        specs = dict(in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
        mapped = jax.shard_map(fn, mesh=mesh, check_vma=settings["check_vma"], **specs)
        return mapped if options["axis_name"] else fn

    def on_a_slice(params, batch):
        if options["axis_name"] and settings["check_vma"]:
            params = jax.lax.pcast(params, "data", to="varying")
        with_plain_jax(params, {k: x[: len(x) // settings["slices"]] for k, x in batch.items()})

    kind = "ordinary" if settings["is_ordinary"] else "other"
    try:
        plain = jax.jit(with_plain_jax).lower(params, batch)
        jax.eval_shape(on_devices(on_a_slice), params, batch)
    except Exception as error:
        raise oracle.InvalidProgram from error
    try:
        lowered = jax.jit(on_devices(with_a_step)).lower(params, batch)
    except ValueError as error:
        if "cannot split this loss" not in str(error):
            raise
        return [f"{kind}, refused"]
    found, exact = (oracle.leaves(x.compile()(params, batch)) for x in (lowered, plain))
    if all(np.isfinite(x).all() for x in exact.values()):
        oracle.compare(found, exact, TOLERANCE, "in slices")
    return [f"{kind}, exact"]
