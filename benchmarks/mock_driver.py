"""A mock of NVIDIA's driver, with which XLA compiles cuDNN's attention where there is no GPU.

cuDNN picks and builds its kernels from a description of the card, but still opens the driver's
library. The mock accepts the built kernels, and answers every other call with "no device".
"""

import ctypes
import functools
import importlib.metadata
import re
import subprocess
import tempfile
from pathlib import Path

_LIBRARY = "libcuda.so.1"
_NO_DEVICE = "() { return 34; }"  # CUDA_ERROR_STUB_LIBRARY.
_GIVE_A_HANDLE = "(void **handle) { *handle = (void *) 1; return 0; }"
_BODIES = {
    "cuLibraryLoadData": _GIVE_A_HANDLE,
    "cuLibraryGetKernel": _GIVE_A_HANDLE,
    "cuLibraryUnload": "() { return 0; }",
}


@functools.cache
def load_unless_real() -> None:
    """Loads the mock into this process, unless the machine has a real driver."""
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        _build_and_load()
    # NVRTC opens this library by name, and it is not on the loader's path.
    ctypes.CDLL(str(_installed_file("nvidia-cuda-nvrtc", "libnvrtc-builtins.so.*")))


def _build_and_load() -> None:
    header = _installed_file("nvidia-cuda-runtime", "include/cuda.h").read_text()
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", header)))
    source = "\n".join(f"int {name}{_BODIES.get(name, _NO_DEVICE)}" for name in names)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/{_LIBRARY}"
        # Once a library with this soname is loaded, every later `dlopen` of the name finds it.
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{_LIBRARY}", "-o", path, "-xc", "-"]
        subprocess.run(command, input=source.encode(), check=True)
        ctypes.CDLL(path)


def _installed_file(package: str, pattern: str) -> Path:
    files = importlib.metadata.files(package) or []
    return Path(next(file for file in files if file.match(pattern)).locate())
