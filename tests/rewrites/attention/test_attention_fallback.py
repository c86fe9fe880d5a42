"""What happens when a kernel is refused, is wrong, or is not there."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jmp_scaling as js
from jmp_scaling._jax import kernel_check
from jmp_scaling._jax.kernel_check import KernelFallbackWarning
from jmp_scaling._rewrites.attention import attention_kernels
from jmp_scaling._rewrites.attention.kernels import cudnn
from tests.attention_checks import BF16, F16
from tests.helpers import NOISE, error
from tests.spellings import by_einsum, qkv
from tests.twin import Twin

pytestmark = pytest.mark.kernel_trial
ARGS = qkv(300, batch=3)


def loss(*xs):
    return jnp.sin(by_einsum(*xs, lambda s: s)).sum()


def gradient(fn=loss, policy=F16, **options):
    return jax.jit(jax.grad(js.autocast(fn, policy, **options), (0, 1, 2)))


@pytest.fixture
def spoil(twin, monkeypatch):
    """Has the twin's call go through a function of that call, its `q`, `k` and `v`."""
    sound = Twin.dot_product_attention

    def install(change):
        def call(self, q, k, v, **options):
            return change(lambda *xs: sound(self, *xs, **options), q, k, v)

        monkeypatch.setattr(Twin, "dot_product_attention", call)

    monkeypatch.setattr(kernel_check, "_verdicts", {})
    return install


def refuses_the_real_size(attend, q, k, v):
    if q.shape[:2] == (3, 300):
        raise NotImplementedError("no engine")
    return attend(q, k, v)


def is_refused_by_xla(attend, q, k, v):
    out = attend(q, k, v)
    missing = jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct((), out.dtype))
    return out + missing(jax.lax.stop_gradient(q))


@jax.custom_jvp
def with_wrong_gradient(out):
    return out


with_wrong_gradient.defjvps(lambda tangent, out, x: 2 * tangent)

FAULTS = {
    "fails .NotImplementedError: no engine": refuses_the_real_size,
    "fails .*no_such_kernel": is_refused_by_xla,
    "gives wrong results": lambda attend, *xs: attend(*xs) * 1.1,
    "gives wrong results on": lambda attend, *xs: attend(*xs) * jnp.nan,
    "gives wrong results on this": lambda attend, *xs: with_wrong_gradient(attend(*xs)),
    "hides an inf": lambda attend, *xs: attend(*map(jnp.nan_to_num, xs[:2]), xs[2].clip(-9, 9)),
}


@pytest.mark.parametrize("problem", FAULTS)
def test_a_faulty_kernel_warns_once_and_is_not_used(spoil, problem):
    spoil(FAULTS[problem])
    with pytest.warns(
        KernelFallbackWarning, match=f"The twin attention kernel {problem}"
    ) as caught:
        ours = gradient()(*ARGS)
    assert len(caught) == 1
    assert NOISE < error(ours, jax.grad(loss, (0, 1, 2))(*ARGS)) < 3e-3
    (info,) = js.explain(loss, F16)(*ARGS).attentions
    assert (info.way, info.reason[:25]) == ("plain", "the twin attention kernel")
    with pytest.raises(ValueError, match=f"attention='fused' .*spellings.py.*{problem}"):
        gradient(attention="fused")(*ARGS)


@pytest.mark.parametrize(
    "message",
    [
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2097152 bytes.",
        "INTERNAL: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
@pytest.mark.parametrize("failures", [1, 2])
def test_a_full_memory_is_no_verdict(spoil, twin, message, failures):
    pending = [jax.errors.JaxRuntimeError(message) for _ in range(failures)]

    def runs_out(attend, *xs):
        if pending:
            raise pending.pop()
        return attend(*xs)

    spoil(runs_out)
    if failures == 2:
        with pytest.raises(jax.errors.JaxRuntimeError, match="Free some memory"):
            gradient()(*ARGS)
    twin.clear()
    gradient()(*ARGS)
    assert js.explain(loss, F16)(*ARGS).attentions[0].way == "twin"
    assert [form.queries for form in twin][-1] == ARGS[0].shape


def test_too_little_memory_on_the_chip_is_a_verdict(spoil):
    def too_large(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory in memory space vmem")

    spoil(too_large)
    with pytest.warns(KernelFallbackWarning, match="vmem"):
        gradient()(*ARGS)


def test_an_overflow_in_the_kernel_skips_the_step(twin):
    init, step = js.make_train_step(lambda p, x: loss(p * x, *ARGS[1:]), optax.sgd(1.0), F16)
    state, metrics = step(init(jnp.ones(())), ARGS[0].at[0, 0].set(1e5))
    assert (state.params, js.get_loss_scale(state).total_skips, bool(twin)) == (1, 1, True)


def test_debug_nans_does_not_fail_the_trial(spoil):
    jax.config.update("jax_debug_nans", True)
    try:
        assert js.explain(loss, F16)(*qkv()).attentions[0].way == "twin"
    finally:
        jax.config.update("jax_debug_nans", False)


def test_fused_is_the_defaults_program(twin):
    fused, auto = (gradient(attention=way).lower(*ARGS).as_text() for way in ("fused", "auto"))
    assert fused == auto != gradient(attention="plain").lower(*ARGS).as_text()


def test_fused_takes_a_length_at_which_a_kernel_does_not_pay(twin):
    args = qkv(5)
    assert js.explain(loss, F16)(*args).attentions[0].reason == "for twin, shorter than 16"
    assert error(gradient(attention="fused")(*args), jax.grad(loss, (0, 1, 2))(*args)) < 3e-3
    assert twin


def capped(*xs):
    return by_einsum(*xs, jnp.tanh).sum()


@pytest.mark.parametrize(
    "fn, policy, features, reason",
    [
        (capped, BF16, 8, "a soft cap"),
        (loss, "float32", 8, "do not run in one 16-bit type"),
        (loss, BF16, 264, "a head of 264 features"),
    ],
)
def test_fused_says_why_while_tracing(twin, fn, policy, features, reason):
    args = qkv(features=features)
    with pytest.raises(ValueError, match=f"attention at .*spellings.py:.*{reason}.*'auto'"):
        jax.eval_shape(js.autocast(fn, policy, attention="fused"), *args)
    assert reason in js.explain(fn, policy, attention="fused")(*args).attentions[0].reason


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="this device may have a kernel")
@pytest.mark.usefixtures("on_cpu")
def test_fused_on_a_device_with_no_kernel(monkeypatch):
    with pytest.raises(ValueError, match="there is none: no kernel for cpu"):
        gradient(policy=BF16, attention="fused")(*qkv(128, features=64))
    monkeypatch.setattr(attention_kernels.Cudnn, "is_installed", lambda _: False)
    with pytest.raises(ValueError, match="cuDNN is not installed"):
        gradient(attention="fused")(*qkv())


def test_diagnose_and_tune_take_fused(twin):
    fn, params = (
        lambda p: loss(*(p["x"] @ w for w in p["w"])),
        {"x": qkv()[0], "w": [jnp.eye(8)] * 3},
    )
    report = js.diagnose(fn, BF16, attention="fused")(params)
    assert report.fault is None and report.gradient_error > NOISE
    assert js.tune(fn, [BF16, "float32"], max_error=0.1, attention="fused")(params).error < 0.1


@pytest.mark.parametrize("keys, causal", [(63, False), (192, False), (192, True)])
def test_a_half_full_tile_of_keys_never_reaches_the_kernel(twin, keys, causal):
    def low_scores(q, k, v):
        mask = lambda s: jnp.where(jnp.tri(keys, dtype=bool), s, -1e9) if causal else s
        return jnp.sin(by_einsum(q.at[:, 5, :, 0].set(-1024), k.at[..., 0].set(1), v, mask)).sum()

    ours = gradient(low_scores)(*qkv(keys))
    assert twin and error(ours, jax.grad(low_scores, (0, 1, 2))(*qkv(keys))) < 3e-3


def test_the_trial_has_a_query_with_a_very_low_logsumexp(twin, monkeypatch):
    monkeypatch.setattr(cudnn, "_padded_length", lambda keys: keys)
    monkeypatch.setattr(kernel_check, "_verdicts", {})
    with pytest.warns(KernelFallbackWarning, match="gives wrong results"):
        gradient()(*qkv(320))
