import jax
import pytest

from jmp_scaling._jax.target import is_probably_on_gpu


@pytest.mark.parametrize(
    "kind, platform, expected",
    [
        ("NVIDIA H100 80GB HBM3", "gpu", True),
        ("Tesla T4", "gpu", True),
        ("Quadro RTX 8000", "cuda", True),
        ("AMD Instinct MI300X", "gpu", False),
        ("TPU v5 lite", "tpu", False),
        ("cpu", "cpu", False),
    ],
)
def test_a_mesh_tells_whether_its_cards_are_nvidias(kind, platform, expected):
    device = jax.sharding.AbstractDevice(kind, None, platform)
    mesh = jax.sharding.AbstractMesh((8,), ("data",), abstract_device=device)
    assert is_probably_on_gpu(mesh) == expected
