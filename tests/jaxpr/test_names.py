"""Fails when a new JAX renames something that `jmp_scaling/_jax` relies on."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jmp_scaling._jax import calls, names, sources, traits, versions
from jmp_scaling._jax.names import Op
from tests.constructs import CONSTRUCTS, W, X, layer
from tests.helpers import ROOT, equations

FIX = f"jax {jax.__version__} has renamed or removed it. Correct jmp_scaling/_jax/{{}}.py."


def construct(name):
    return lambda x: CONSTRUCTS[name](layer)(W, x)


MAKERS = {
    Op.DOT: lambda x: x @ W,
    Op.CONVOLUTION: lambda x: lax.conv(x[None], x[None], (1,), "SAME"),
    Op.RAGGED_DOT: lambda x: lax.ragged_dot(x, W[None], jnp.array([4])),
    Op.JIT: construct("jit"),
    Op.SCAN: construct("scan"),
    Op.WHILE: lambda x: lax.while_loop(lambda x: x.sum() < 0, jnp.abs, x),
    Op.COND: construct("cond"),
    Op.CHECKPOINT: construct("checkpoint"),
    Op.CHECKPOINT_NAME: lambda x: checkpoint_name(x, "x"),
    Op.SHARD_MAP: construct("shard_map"),
    Op.CUSTOM_JVP: construct("custom_jvp"),
    Op.CUSTOM_VJP: construct("custom_vjp"),
    Op.CUSTOM_VJP_TANGENT: lambda x: jax.jvp(construct("custom_vjp"), (x,), (x,)),
}
# Primitives that only some of the supported versions have.
OPTIONAL = {"one_minus_square", "stack", "unstack", "tile"}


def exported_primitives():
    modules = (jax.extend.core.primitives, lax)
    found = (
        getattr(module, name) for module in modules for name in dir(module) if name[-2:] == "_p"
    )
    # Nothing exports these.
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Explicit,))
    vary = jax.shard_map(
        lambda x: lax.pcast(x, "d", to="varying"), in_specs=jax.P(), out_specs=jax.P("d")
    )
    with jax.set_mesh(mesh):
        made = ops_in(lambda x: jax.sharding.reshard(vary(x), jax.P()))
        total = jax.shard_map(
            lambda x: lax.psum(lax.pcast(x, "d", to="varying"), "d"),
            in_specs=jax.P(),
            out_specs=jax.P(),
        )
        made |= ops_in(total)
    made |= ops_in(lambda x: jax.random.uniform(jax.random.PRNGKey(0)))
    return {primitive.name for primitive in found} | made


def ops_in(fn):
    return {names.op(eqn) for eqn in equations(jax.make_jaxpr(fn)(X))}


@pytest.mark.parametrize("op", Op)
def test_each_primitive_has_the_name_that_we_know(op):
    known = ops_in(MAKERS[op]) if op in MAKERS else exported_primitives()
    assert op in known, f"No primitive is called {op.value!r}: " + FIX.format("names")


def test_the_listed_primitives_exist():
    listed = {name for group in vars(traits).values() if type(group) is frozenset for name in group}
    missing = listed - exported_primitives() - OPTIONAL - set(MAKERS)
    assert not missing, f"No primitive is called {missing}: " + FIX.format("traits")


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_each_body_is_found_with_its_operands(name):
    for eqn in equations(jax.make_jaxpr(construct(name))(X)):
        given = [len(body.positions) for body in calls.bodies(eqn)]
        taken = [len(versions.opened(jaxpr).invars) for jaxpr in calls.inner_jaxprs(eqn)]
        assert given == taken, f"The body of {eqn.primitive} is not found: " + FIX.format("calls")


@pytest.mark.parametrize(
    "fn", [jax.nn.relu, jax.nn.relu6, jax.nn.softplus, jax.nn.softmax, jax.nn.logsumexp]
)
def test_jaxs_own_derivative_rules_are_recognised(fn):
    rules = [e for e in equations(jax.make_jaxpr(fn)(X)) if names.op(e) == Op.CUSTOM_JVP]
    assert all(map(calls.plain_rule_name, rules)), f"The rule of {fn}: " + FIX.format("names")


def test_the_backward_pass_and_its_recomputation_are_recognised():
    grad = jax.grad(jax.checkpoint(lambda x: jnp.sin(x @ W).sum()))
    eqns = list(equations(jax.make_jaxpr(grad)(X)))
    scopes = {name for eqn in eqns for name in sources.scope_names(eqn)}
    assert names.RECOMPUTED_SCOPE in scopes, "The scope of a recomputation: " + FIX.format("names")
    assert any(map(sources.is_transposed, eqns)), "The backward pass's mark: " + FIX.format(
        "sources"
    )


def test_no_other_layer_knows_jaxs_insides():
    insides = re.compile(r"\.primitive\b|source_info|jax\.interpreters|Primitive\(")
    own_primitives = ("branch.py", "identity.py", "on_demand.py", "linearization.py")
    for path in ROOT.glob("jmp_scaling/**/*.py"):
        if path.parent.name not in ("_jax", "_graph") and path.name not in own_primitives:
            assert not insides.search(path.read_text("utf-8")), path
