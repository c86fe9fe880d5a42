"""Two real processes on loopback. Run as a program, this file is one of them."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import optax

import jmp_scaling as js
from tests.helpers import ROOT, flat, mlp_batch, mlp_loss, mlp_params, poisoned


def train(place=lambda tree: tree, gather=lambda tree: tree):
    tx = optax.chain(js.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9))
    init, step = js.make_train_step(mlp_loss, tx, "mixed_float16")
    state = js.set_loss_scale(init(place(mlp_params())), scale=1024)
    with js.Monitor(progress=False) as monitor:
        for batch in (mlp_batch(), poisoned(mlp_batch(), row=15), mlp_batch(seed=3)):
            state, metrics = step(state, place(batch))
            monitor.update(metrics)
    return [
        js.state_dict(state),
        monitor.history["applied"].tolist(),
        flat(gather(state.params)).tolist(),
    ]


def test_two_processes_match_one():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # With a warm cache, the two hang.
    command = [sys.executable, "-m", "tests.train.test_processes", address]
    processes = [
        subprocess.Popen(
            [*command, rank], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
        )
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    expected = train()
    assert first == second and first[:2] == expected[:2] and first[1] == [True, False, True]
    np.testing.assert_allclose(first[2], expected[2], atol=1e-4)


if __name__ == "__main__":
    jax.distributed.initialize(
        sys.argv[1],
        2,
        int(sys.argv[2]),
        coordinator_bind_address=sys.argv[1],
        cluster_detection_method="deactivate",
    )
    mesh = jax.sharding.Mesh(jax.devices(), "d")

    def shard(x):
        return jax.make_array_from_callback(
            x.shape, jax.NamedSharding(mesh, jax.P("d")), np.asarray(x).__getitem__
        )

    replicate = jax.jit(lambda tree: tree, out_shardings=jax.NamedSharding(mesh, jax.P()))
    print(json.dumps(train(lambda tree: jax.tree.map(shard, tree), replicate)))
