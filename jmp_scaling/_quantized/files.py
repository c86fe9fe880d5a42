"""Saving trees of parameters, quantized or not, as safetensors files.

Each array is a tensor that is named by its path, such as `dense/kernel/values`. FP8 and FP4 are
stored as uint8, because the library's NumPy reader lacks them. The file's metadata has a JSON
manifest, with an entry for each leaf or `Quantized` of the tree:

    "dense/bias": {"keys": ["dense", "bias"], "array": ["float32", [64], CHECKSUM]}
    "dense/kernel": {"keys": [...], "values": {"array": ...}, "scale": {"array": ...}}
    "rate": {"keys": ["rate"], "constant": 0.1}
    "rng": {"keys": ["rng"], "key_type": "threefry2x32", "array": ["uint32", [2], CHECKSUM]}
    "layers/1": {"keys": ["layers", [1]], "empty": []}

The last is a node with nothing to save. It keeps that node's place in a tree that is loaded.
"""

import contextlib
import json
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, KeyPath, SequenceKey

from jmp_scaling._base.extras import needs
from jmp_scaling._base.quantized import Quantized, is_quantized
from jmp_scaling._base.tree import PyTree, is_array, is_key, is_shaped, path_name
from jmp_scaling._formats.format import E2M1

_MANIFEST, _MANIFEST_CHECKSUM = "jmp_scaling.manifest.1", "jmp_scaling.checksum"
_Entry: TypeAlias = dict[str, Any]
_CONSTANTS = (bool, int, float, str)
_FP8_DTYPES = {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
}


def save_safetensors(params: PyTree, path: str | os.PathLike[str]) -> None:
    """Writes a tree of arrays to a safetensors file. 4-bit values take half a byte each.

    The file is replaced only once the new one is complete. This needs the `safetensors` package.

    Args:
        params: Any pytree, which may hold `Quantized` weights. Random keys, numbers and strings
            are saved too. Other leaves, such as an Equinox model's functions, are not.
        path: The file.
    """
    with needs("safetensors", "safetensors", "save_safetensors"):
        from safetensors import SafetensorError
        from safetensors.numpy import save_file
    if isinstance(params, str | os.PathLike):
        raise TypeError("The parameters come first: save_safetensors(params, path).")
    tensors: dict[str, np.ndarray] = {}
    manifest: dict[str, _Entry] = {}

    def add(name: str, x: PyTree) -> _Entry:
        if is_quantized(x):
            return {field: add(f"{name}/{field}", part) for field, part in x._asdict().items()}
        if x is None or (isinstance(x, _CONSTANTS) and not is_array(x)):
            return {"constant": x}
        if is_key(x):
            return {"key_type": str(jax.random.key_impl(x)), **add(name, jax.random.key_data(x))}
        if not is_array(x):
            raise TypeError(f"{name!r} is a {type(x).__name__}, which has no values to save.")
        _check_is_new(name, tensors)
        if name == "__metadata__":
            raise ValueError("safetensors reserves the name '__metadata__'. Rename that leaf.")
        tensors[name] = _packed(np.asarray(x, x.dtype.newbyteorder("="), order="C"))
        return {"array": [x.dtype.name, x.shape, _checksum(x.dtype.name, x.shape, tensors[name])]}

    for keys, node in jax.tree.leaves_with_path(params, is_leaf=_is_leaf):
        _check_is_new(name := path_name(keys), manifest)
        empty: object = (
            {} if isinstance(node, dict) else [] if isinstance(node, list | tuple) else None
        )
        entry = add(name, node) if _is_saved(node) else {"empty": empty}
        manifest[name] = {"keys": _as_json(keys), **entry}
    if not tensors:
        raise TypeError(f"There is no array to save in this {type(params).__name__}.")
    text = json.dumps(manifest)
    try:
        with _replacing(Path(path).resolve()) as partial:
            save_file(tensors, partial, {_MANIFEST: text, _MANIFEST_CHECKSUM: _text_checksum(text)})
    except SafetensorError as error:
        raise OSError(f"Could not write {path}: {error}") from None
    except OSError as error:  # It would name the temporary file.
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


def load_safetensors(path: str | os.PathLike[str], like: PyTree = None) -> PyTree:
    """Reads a tree from a safetensors file, with the very bits and dtypes that were saved.

    Args:
        path: A file from `save_safetensors`. One from elsewhere gives a flat dict.
        like: A tree with the structure and the shapes to expect, such as the model or the result of
            `jax.eval_shape`. It need not be quantized, but a `Quantized` in it must have the saved
            format. Arrays get its shardings. Without it, the result is nested dicts and lists.

    Raises:
        ValueError: If the file is damaged, or does not fit `like`.
    """
    with needs("safetensors", "safetensors", "load_safetensors"):
        from safetensors import SafetensorError, safe_open
    open(path, "rb").close()  # Python's errors say more than the library's.
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if _MANIFEST in metadata or _MANIFEST_CHECKSUM in metadata:
                saved = _read(file.get_tensor, file.keys(), metadata)
            else:
                saved = {name: ([name], x) for name, x in _read_foreign(file, path).items()}
    except NotImplementedError as error:
        raise ValueError(f"Could not read {path}: {error}.") from None
    except (SafetensorError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"Could not read {path}: {error}. It is damaged, or is not a file that "
            "save_safetensors can write. Copy or save it again."
        ) from None
    if like is None:
        return _nested([(keys, _placed(node, None)) for keys, node in saved.values()])
    saved = {name: x for name, x in saved.items() if _is_saved(x[1])}

    def restored(keys: KeyPath, expected: PyTree) -> PyTree:
        if not _is_saved(expected):
            return expected
        if (name := path_name(keys)) not in saved:
            if isinstance(expected, _CONSTANTS):
                return expected
            raise ValueError(f"{path} does not fit `like`: the file has no {name!r}.")
        _, node = saved.pop(name)
        if not _fits(node, expected):
            raise ValueError(
                f"{path} does not fit `like`: {name!r} is {_describe(node)} in the file, and "
                f"{_describe(expected)} in `like`."
            )
        return _placed(node, expected)

    result = jax.tree.map_with_path(restored, like, is_leaf=is_quantized)
    if saved:
        raise ValueError(f"{path} does not fit `like`, which has no {next(iter(saved))!r}.")
    return result


def _is_leaf(node: object) -> bool:
    return (
        node is None or is_quantized(node) or (isinstance(node, dict | list | tuple) and not node)
    )


def _is_saved(node: object) -> bool:
    return is_quantized(node) or is_shaped(node) or isinstance(node, _CONSTANTS)


def _check_is_new(name: str, names: dict[str, Any]) -> None:
    if name in names:
        raise ValueError(f"Two leaves have the path {name!r}. Rename one of them.")


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path` in one step."""
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        partial, blank = Path(folder, "partial"), Path(folder, "blank")
        yield partial
        with open(partial, "r+b") as file:
            os.fsync(file)
        blank.touch()  # It has the usual permissions. The library's file is private.
        shutil.copymode(path if path.is_file() else blank, partial)
        partial.replace(path)


def _packed(x: np.ndarray) -> np.ndarray:
    """Returns an array as it is stored. Of two FP4 values, the first takes a byte's low half."""
    if x.dtype.itemsize > 1 or x.dtype in (np.bool_, np.int8):
        return x
    if x.dtype != E2M1:
        return x.view(np.uint8)
    codes = np.pad(x.view(np.uint8).ravel() & 15, (0, x.size % 2))
    pairs = codes[::2] | codes[1::2] << 4
    is_by_rows = x.ndim > 0 and x.shape[-1] % 2 == 0
    return pairs.reshape(*x.shape[:-1], x.shape[-1] // 2) if is_by_rows else pairs


def _unpacked(stored: np.ndarray, dtype: np.dtype, shape: list[int]) -> np.ndarray:
    if dtype == E2M1:
        stored = np.stack([stored & 15, stored >> 4], -1).ravel()[: math.prod(shape)]
    return stored.view(dtype).reshape(shape)


def _checksum(dtype: str, shape: Any, stored: np.ndarray) -> int:
    """The safetensors format has none, so it would not notice a changed value."""
    return zlib.crc32(stored.ravel().view(np.uint8).data, zlib.crc32(f"{dtype}{[*shape]}".encode()))


def _text_checksum(text: str) -> str:
    return str(zlib.crc32(text.encode()))


def _read_foreign(file: Any, path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Returns the tensors of an open file that another tool wrote."""
    from safetensors import deserialize

    codes = {name: file.get_slice(name).get_dtype() for name in file.keys()}
    for name, code in codes.items():
        if code.startswith(("F4", "F6", "F8")) and code not in _FP8_DTYPES:
            raise NotImplementedError(
                f"{name!r} has the dtype {code}, which load_safetensors does not support"
            )
    found = {name: file.get_tensor(name) for name in codes if codes[name] not in _FP8_DTYPES}
    if len(found) < len(codes):  # The library gives FP8 to NumPy only as bytes.
        for name, tensor in deserialize(Path(path).read_bytes()):
            if dtype := _FP8_DTYPES.get(tensor["dtype"]):
                found[name] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    return {name: found[name] for name in codes}


def _read(
    tensor: Callable[[str], np.ndarray], names: list[str], metadata: dict[str, str]
) -> dict[str, tuple[list[Any], PyTree]]:
    """Returns the keys and the value of each leaf or `Quantized` in a file, by its path."""
    manifest, unread = metadata.get(_MANIFEST, ""), set(names)
    if _text_checksum(manifest) != metadata.get(_MANIFEST_CHECKSUM):
        raise ValueError("the checksum of its manifest is wrong")

    def node(name: str, entry: _Entry) -> PyTree:
        if "constant" in entry:
            return entry["constant"]
        if "empty" in entry:
            return entry["empty"]
        if "array" not in entry:
            return Quantized(
                *(node(f"{name}/{field}", entry[field]) for field in Quantized._fields)
            )
        (dtype, shape, checksum), stored = entry["array"], tensor(name)
        # Version 0.3 took a big-endian array's checksum before its bytes were swapped.
        is_sound = _checksum(dtype, shape, stored) == checksum
        if not is_sound and _checksum(dtype, shape, stored.byteswap()) != checksum:
            raise ValueError(f"the checksum of {name!r} is wrong")
        unread.remove(name)
        array = _unpacked(stored, np.dtype(dtype), shape)
        if "key_type" in entry:
            return jax.random.wrap_key_data(jnp.asarray(array), impl=entry["key_type"])
        return array

    saved = {name: (x["keys"], node(name, x)) for name, x in json.loads(manifest).items()}
    if unread:
        raise ValueError(f"its manifest lacks {min(unread)!r}")
    return saved


def _as_json(keys: KeyPath) -> list[Any]:
    """Returns a path's keys, with `[3]` for a list's index, which differs from a dict's key 3."""

    def plain(key: Any) -> object:
        if isinstance(key, SequenceKey):
            return [key.idx]
        return key.key if isinstance(key, DictKey) and type(key.key) is int else path_name([key])

    return list(map(plain, keys))


def _nested(leaves: list[tuple[list[Any], PyTree]]) -> PyTree:
    """Builds dicts and lists from the leaves' keys."""
    if leaves and not leaves[0][0]:
        return leaves[0][1]
    children: dict[Any, list[tuple[list[Any], PyTree]]] = {}
    for (key, *rest), leaf in leaves:
        children.setdefault(key[0] if isinstance(key, list) else key, []).append((rest, leaf))
    built = {key: _nested(child) for key, child in children.items()}
    is_list = leaves and isinstance(leaves[0][0][0], list)
    return list(built.values()) if is_list else built


def _fits(node: PyTree, expected: PyTree) -> bool:
    if is_quantized(expected):
        return _describe(node) == _describe(expected)
    if not (is_shaped(expected) and (is_shaped(node) or is_quantized(node))):
        return not is_quantized(node) and np.shape(node) == np.shape(expected)
    if is_quantized(node):
        return node.values.shape == expected.shape and _is_float(expected)
    return np.shape(node) == expected.shape and _is_float(node) == _is_float(expected)


def _is_float(x: PyTree) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _describe(x: PyTree) -> str:
    if is_quantized(x):
        return f"{_describe(x.values)} with scales {_describe(x.scale)}"
    return f"{x.dtype}{list(x.shape)}" if is_shaped(x) else f"a {type(x).__name__}"


def _keeps_dtype(x: jax.Array | np.ndarray) -> bool:
    """Without `jax_enable_x64`, JAX would round a 64-bit array."""
    return jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype


def _placed(node: PyTree, expected: PyTree) -> PyTree:
    """Moves arrays to the devices, with the sharding of `expected` if it has one."""
    if is_quantized(node):
        parts = expected if is_quantized(expected) else (expected, None)
        return Quantized(*map(_placed, node, parts))
    if not is_array(node) or not (is_key(node) or _keeps_dtype(node)):
        return node
    sharding = getattr(expected, "sharding", None)
    has_devices = isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh)
    return jax.device_put(node, sharding if has_devices else None)
