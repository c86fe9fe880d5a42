"""Trains with the batch and the parameters sharded over all devices, or four simulated ones."""

import jax
import numpy as np
import optax
from regression import init_params, loss_fn

import jmp_scaling as js


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))

    def shard(x: jax.Array) -> jax.Array:
        spec = jax.P("data") if len(x) % mesh.size == 0 else jax.P()
        return jax.device_put(x, jax.NamedSharding(mesh, spec))

    optimizer = optax.chain(js.clip_by_global_norm(1.0), optax.adam(3e-3))
    init, step = js.make_train_step(loss_fn, optimizer, "mixed_float16", microbatches=2)
    state = init(jax.tree.map(shard, init_params(jax.random.key(0))))

    rng = np.random.default_rng(0)
    with js.Monitor(progress=False) as monitor:
        for _ in range(3):
            for _ in range(50):
                x = rng.normal(size=(16 * mesh.size, 8)).astype(np.float32)
                state, metrics = step(state, shard(x), shard(np.sin(x[:, :4])))
                monitor.update(metrics)
            line = "epoch {epoch}  loss {loss:.4f}  scale {loss_scale:g}  skipped {skipped}"
            print(line.format(**monitor.end_epoch()))
    spec = state.params["hidden"]["w"].sharding.spec
    print(f"{mesh.size} devices, hidden weights sharded as {spec}")


if __name__ == "__main__":
    main()
