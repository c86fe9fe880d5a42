"""These need PyTorch, which is too large for `make test`. `make test-torch` runs them."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_scaling as js
from tests.helpers import error

pytest.importorskip("torchax")
torch = pytest.importorskip("torch")
nn = torch.nn
KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(1, 2, size=(8, 3, 6, 6)).astype("float32")


def convnet():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 16, 3, bias=False),
        nn.BatchNorm2d(16, momentum=0.3),
        nn.Tanh(),
        nn.Conv2d(16, 16, 1, bias=False),
        nn.InstanceNorm2d(16, track_running_stats=True),
        nn.Flatten(),
        nn.Linear(256, 32, bias=False),
        nn.BatchNorm1d(32),
        nn.Tanh(),
        nn.Linear(32, 2),
    )
    module[-1].bias.requires_grad = False
    return module


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize(("policy", "bound"), [("float32", 1e-3), ("mixed_float16", 2e-2)])
def test_steps_follow_pytorchs_own(policy, bound, mode):
    module = convnet().train(mode == "train")
    start = {name: x.numpy().copy() for name, x in module.state_dict().items()}
    params, buffers, apply = js.torchax.extract(module)

    def loss_fn(params, buffers, x):
        out, buffers = apply(params, buffers, KEY, x)
        return jnp.mean((out - 1) ** 2), buffers

    optimizer = js.with_loss_scaling(optax.sgd(0.1), js.LossScaleConfig(init_scale=256))
    init, step = js.make_train_step(loss_fn, optimizer, policy, has_state=True)
    state, reference = init(params, buffers), copy.deepcopy(module)
    sgd = torch.optim.SGD(reference.parameters(), 0.1)
    for _ in range(2):
        state, _ = step(state, X)
        sgd.zero_grad()
        ((reference(torch.tensor(X)) - 1) ** 2).mean().backward()
        sgd.step()
    found = state.params | state.model_state
    assert found.keys() == start.keys()
    for name, expected in reference.state_dict().items():
        np.testing.assert_array_equal(module.state_dict()[name], start[name])
        change = expected.numpy() - start[name]
        missed = np.linalg.norm(found[name] - expected.numpy())
        assert missed <= bound * np.linalg.norm(change) + 1e-7, name


def test_dropout_follows_the_key():
    *state, apply = js.torchax.extract(nn.Dropout(0.25))
    dropped = jax.jit(lambda key: apply(*state, key, jnp.ones(4096))[0])
    first, second = dropped(KEY), dropped(jax.random.key(1))
    np.testing.assert_array_equal(first, dropped(KEY))
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3], rtol=1e-6)
    assert 0.22 < np.mean(first == 0) < 0.28
    assert np.mean((first == 0) & (second == 0)) < 0.08


def test_tied_weights_are_one_parameter():
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    module[1].weight = module[0].weight
    params, buffers, apply = js.torchax.extract(module)
    grads = jax.grad(lambda p: apply(p, buffers, KEY, jnp.eye(4))[0].sum())(params)
    module(torch.eye(4)).sum().backward()
    assert error(grads, {"0.weight": module[0].weight.grad.numpy()}) < 1e-5


def test_numpy_arrays_and_tensors_are_taken_too():
    *state, apply = js.torchax.extract(module := convnet().eval())
    for x in X, torch.tensor(X):
        assert (
            error(apply(*state, KEY, input=x)[0], module(torch.tensor(X)).detach().numpy()) < 1e-4
        )
