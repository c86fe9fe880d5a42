"""Trees of parameters in safetensors files."""

import json
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jmp_scaling as js
from tests.helpers import DATA, bits, normal

W = normal(0, 64, 64)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "int8", "float8"])
def test_a_tree_comes_back_bit_for_bit(path, format):
    plain = {
        "mlp/~/linear": [{"w": W}, {"b": W[0].astype(jnp.bfloat16)}],
        "steps": {3: jnp.int32(7)},
    }
    params = js.quantize_params(plain, format)
    js.save_safetensors(params, path)
    assert bits(js.load_safetensors(path)) == bits(params)
    for like in (params, jax.eval_shape(lambda: plain)):
        assert bits(js.load_safetensors(str(path), like)) == bits(params)
    stored = safetensors.numpy.load_file(path)["mlp/~/linear/0/w/values"]
    assert stored.nbytes == W.size // (2 if "fp4" in format else 1)


def test_two_fp4_values_share_a_byte_with_the_first_in_the_low_half(path):
    odd = np.array([[0.5, -6, 1], [-0.0, 3, 2], [1, 1, 4]], jnp.float4_e2m1fn)
    params = {"odd": odd, "view": odd.T[:, :2], "wide": np.array([2**40]), "none": odd[:0, :2]}
    js.save_safetensors(params, path)
    assert safetensors.numpy.load_file(path)["odd"].tolist() == [0xF1, 0x82, 0x45, 0x22, 0x06]
    assert bits(js.load_safetensors(path)) == bits(params)


def test_models_come_back_as_models(path):
    make = lambda seed, p: [eqx.nn.MLP(64, 2, 64, 1, key=jax.random.key(seed)), eqx.nn.Dropout(p)]
    js.save_safetensors(model := js.quantize_params(make(0, 0.25), "int8"), path)
    assert eqx.tree_equal(js.load_safetensors(path, make(1, 0.5)), model)
    linear = js.quantize_params(nnx.Linear(64, 64, rngs=nnx.Rngs(0)), "int8")
    js.save_safetensors(linear, path)
    like = nnx.eval_shape(lambda: nnx.Linear(64, 64, rngs=nnx.Rngs(1)))
    assert bits(js.load_safetensors(path, like))[1] == bits(linear)[1]


def test_nodes_with_no_arrays_keep_their_places(path):
    params = {"layers": [[W], (), [W], ()], "lora": {}, "bias": None}  # As stax has them.
    js.save_safetensors(params, path)
    expected = params | {"layers": [[W], [], [W], []]}
    assert jax.tree.structure(js.load_safetensors(path)) == jax.tree.structure(expected)
    assert jax.tree.structure(js.load_safetensors(path, params)) == jax.tree.structure(params)


def test_a_model_with_random_keys_comes_back_with_them(path):
    make = lambda seed: nnx.Sequential(
        nnx.Linear(64, 64, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed))
    )
    js.save_safetensors(make(1), path)
    np.testing.assert_array_equal(js.load_safetensors(path, make(2))(W), make(1)(W))


def test_arrays_get_the_shardings_of_like(path):
    rows = jax.NamedSharding(jax.make_mesh((4,), ("d",), devices=jax.devices("cpu")), jax.P("d"))
    js.save_safetensors(js.quantize_params({"w": W}, "int8"), path)
    like = {"w": jax.ShapeDtypeStruct(W.shape, W.dtype, sharding=rows)}
    assert js.load_safetensors(path, like)["w"].values.sharding == rows


def test_a_file_from_elsewhere_is_a_flat_dict(path):
    safetensors.numpy.save_file({"model.norm.weight": np.asarray(W)}, path)
    assert bits(js.load_safetensors(path)) == bits({"model.norm.weight": W})


def one_line_error(path, like, message):
    with pytest.raises(ValueError, match=message) as raised:
        js.load_safetensors(path, like)
    assert "\n" not in str(raised.value) and path.name in str(raised.value)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\n",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b"[64, 64]", b"[32, 64]"),
        lambda data: data.replace(b"array", b"arraz"),
        lambda data: data.replace(b"manifest", b"manifesT"),
        lambda data: data.replace(b'[\\"w\\"]', b'[\\"v\\"]'),
        lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    ],
)
def test_a_damaged_file(path, damage):
    js.save_safetensors(js.quantize_params({"w": W}, "nvfp4"), path)
    path.write_bytes(damage(path.read_bytes()))
    one_line_error(path, None, "damaged")


def test_a_file_that_does_not_fit(path):
    js.save_safetensors(js.quantize_params({"w": W, "b": W[0]}, "nvfp4"), path)
    one_line_error(path, {"w": W}, "has no 'b'")
    one_line_error(path, {"w": W, "b": W[0], "c": W}, "the file has no 'c'")
    one_line_error(path, {"w": W[1:], "b": W[0]}, r"'w' is float4.*float32\[63, 64\] in `like`")
    one_line_error(path, {"w": W, "b": jnp.arange(64)}, "'b' is float32.*int32")
    one_line_error(path, js.quantize_params({"w": W, "b": W[0]}, "mxfp4"), "e4m3.*e8m0")


def test_a_failed_write_leaves_the_old_file_whole(path, monkeypatch):
    def fill_the_disk(tensors, file, metadata):
        file.write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    js.save_safetensors({"w": W}, path)
    before = path.read_bytes()
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match=f"{path.name}: No space"):
        js.save_safetensors({"w": -W}, path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda path: js.save_safetensors(path, {"w": W}), "parameters come first"),
        (lambda path: js.save_safetensors({"w": W}, path / "in"), "weights.safetensors.in'"),
        (lambda path: js.save_safetensors({"a/b": W, "a": {"b": W}}, path), "Two leaves"),
        (lambda path: js.save_safetensors(object(), path), "no array to save"),
        (js.load_safetensors, "No such file"),
    ],
)
def test_misuse(path, call, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        call(path)


def test_the_missing_package_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ModuleNotFoundError, match="pip install safetensors"):
        js.save_safetensors({"w": W}, path)


def test_a_big_endian_array_is_read_back(path):
    js.save_safetensors({"w": np.array([1.5, -2], ">f4"), "n": np.array([7], ">i2")}, path)
    assert jax.tree.map(lambda x: x.tolist(), js.load_safetensors(path)) == {
        "w": [1.5, -2],
        "n": [7],
    }


def test_a_big_endian_array_that_version_0_3_saved_is_read():
    stored = js.load_safetensors(DATA / "format_1_big_endian.safetensors")
    assert stored["w"].tolist() == [1.5, -2]


def test_the_formats_own_key_is_refused_when_saved(path):
    with pytest.raises(ValueError, match="reserves the name '__metadata__'"):
        js.save_safetensors({"__metadata__": jnp.ones(2)}, path)
    assert not path.exists()


def write_foreign_file(path, dtype, shape):
    """Two bytes of a type that NumPy lacks, and a float32 scale."""
    header = {
        "scale": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]},
        "w": {"dtype": dtype, "shape": shape, "data_offsets": [4, 6]},
    }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + np.float32(3).tobytes() + b"\x38\x40")


@pytest.mark.parametrize("code, values", [("F8_E4M3", [[1, 2]]), ("F8_E5M2", [[0.5, 2]])])
def test_another_tools_fp8_is_read(path, code, values):
    write_foreign_file(path, code, [1, 2])
    loaded = js.load_safetensors(path)
    assert loaded["w"].dtype.itemsize == 1 and loaded["w"].astype(float).tolist() == values
    assert loaded["scale"] == 3


def test_an_unknown_dtype_is_not_called_damage(path):
    write_foreign_file(path, "F4", [4])
    with pytest.raises(ValueError, match="'w' has the dtype F4, which .* does not support.$"):
        js.load_safetensors(path)
