"""Output layers and their losses. Each function adds terms to a `Program`."""

from tests.fuzz.layers import MASKS, dense, stray_id, weight


def regression(g, x, sizes):
    error = f"{dense(g, x, sizes.width, 4)} - {g.data('normal', (*sizes[:2], 4))}"
    g.terms.append(total(g, g.let("e", f"(({error}) ** 2).mean(-1)"), sizes))


def classification(g, x, sizes):
    classes = g.choose(96, 131)
    own_cast = "({}.astype(jnp.bfloat16) @ {}.astype(jnp.bfloat16)).astype(jnp.float32)"
    product = g.choose(
        *["{} @ {}"] * 4, own_cast, "jnp.einsum('dv,bld->lbv', {1}, {0}).swapaxes(0, 1)"
    )
    z = g.let("z", product.format(x, weight(g, sizes.width, classes)))
    if g.sometimes(5):
        g.aux.append(z)
    kind = g.choose("plain", "plain", "bias", "soft cap", "temperature", "banned class")
    if kind in ("bias", "temperature"):
        z = g.let(
            "z", f"{z} + {g.param(classes)}" if kind == "bias" else f"{z} * {g.param(mean=1)}"
        )
    elif kind != "plain":
        banned = f"jnp.where(jnp.arange({classes}) == {classes} // 2, -30.0, {z})"
        z = g.let("z", f"9 * jnp.tanh({z} / 9)" if kind == "soft cap" else banned)
    if g.sometimes(4):  # Each position predicts the next.
        z, sizes = g.let("z", f"{z}[:, :-1]"), sizes._replace(length=sizes.length - 1)
        x = g.let("x", f"{x}[:, :-1]")
    labels = g.data("ids", sizes[:2], classes, stray_id(g, classes))
    extra = g.choose("none", "none", "z-loss", "value head", "baseline")
    if extra in ("value head", "baseline"):
        value = g.let("value", f"({x} @ {g.param(sizes.width, 1)})[..., 0]")
    if extra == "baseline":
        partition = g.let("partition", f"jnp.exp({z} - {value}[..., None] - 5).sum(-1)")
        g.terms.append(g.let("term", f"jnp.log({partition}).mean()"))
    e = row_losses(g, z, labels, classes)
    if extra == "z-loss":
        e = g.let("e", f"{e} + 0.1 * {g.let('normalizer', f'jax.nn.logsumexp({z}, -1)')} ** 2")
    if extra == "value head":
        advantage = g.let("advantage", f"1 + 0.1 * stop_gradient({e}) - {value}")
        e = g.let("e", f"{e} * stop_gradient({advantage})")
        squares = g.let("squares", f"{advantage} ** 2")
    g.terms.append(total(g, e, sizes, labels))
    if extra == "value head":
        g.terms.append(g.let("term", f"{squares}.mean()"))


def row_losses(g, z, labels, classes):
    kind = g.choose("optax", "optax", "take", "one-hot", "indexed")
    if kind == "optax":
        return g.let("e", f"cross_entropy({z}, {labels})")
    if kind == "take":
        mode = g.choose("'clip'", "'promise_in_bounds'", "'fill', fill_value=0")
        label = g.let("label", f"jnp.take_along_axis({z}, {labels}[..., None], -1, mode={mode})")
        return g.let("e", f"jax.nn.logsumexp({z}, -1) - {label}[..., 0]")
    logs = g.let("logs", f"jax.nn.log_softmax({z})")
    if kind == "one-hot":
        return g.let("e", f"-({logs} * jax.nn.one_hot({labels}, {classes})).sum(-1)")
    picked = f"{logs}.reshape(-1, {classes})[jnp.arange({labels}.size), {labels}.ravel()]"
    return g.let("e", f"-{picked}.reshape({labels}.shape)")


def total(g, e, sizes, labels=None):
    """Adds up the losses of the rows."""
    if g.sometimes(4):
        dpo = "-jax.nn.log_sigmoid(0.1 * ({e}.sum(1) - {e}.sum(1)[::-1] - 1)).mean()"
        grpo = "jnp.minimum(jnp.exp(stop_gradient({e}) - {e}), 1.2).mean(1).prod()"
        return g.let("term", g.choose(dpo, grpo).format(e=e))
    if not g.sometimes(3) and not g.sometimes(2):
        formula = g.choose(
            "{e}.mean()",
            "{e}.sum() / 50",
            "jnp.sqrt(({e} ** 2).mean())",
            "jax.nn.softplus({e}.mean(1) - 4).mean()",
        )
        return g.let("term", formula.format(e=e))
    if labels and g.sometimes(3):
        mask = g.let("mask", f"{labels} > 20")
    else:
        mask = g.data("mask", sizes[:2], g.choose(*MASKS))
    if g.sometimes(3):
        formula = g.choose(
            "jnp.where({mask}.any(), {e}.mean(where={mask}), 0)",
            "({e}.sum(1, where={mask}) / jnp.maximum({mask}.sum(1), 1)).mean()",
        )
        return g.let("term", formula.format(e=e, mask=mask))
    count = g.let("count", f"{mask}.sum()")
    masked = g.let("e", g.choose("{0} * {1}", "jnp.where({1}, {0}, 0)").format(e, mask))
    formula = g.choose(
        "{sum} / jnp.maximum({count}, 1)",
        "jnp.where({count} > 0, {sum} / {count}, 0)",
        "{sum} / {count}",
    )
    return g.let("term", formula.format(sum=g.let("sum", f"{masked}.sum()"), count=count))
