import ast
import importlib.util
import os
import re
import subprocess
import sys
import zipfile

import nbclient
import nbformat
import pytest
from matplotlib import pyplot

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LAYERS = [
    "_base",
    "_formats",
    "_policy",
    "_scale",
    "_optax",
    "_jax",
    "_graph",
    "_quantized",
    "_roles _fp8",
    "_rewrites",
    "_autocast",
    "_train",
    "_reports",
    "_measure _monitor",
    "_diagnosis _tuning",
    "nnx keras torchax compat plot",
    "__init__",
]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda p: p.name)
def test_code_blocks_run(page):
    pyplot.switch_backend("agg")
    namespace = {"__name__": "__main__"}
    for index, block in enumerate(blocks(page)):
        if "import torch" in block and not importlib.util.find_spec("torchax"):
            continue  # PyTorch is too large for the tests' environment.
        exec(compile(block, f"{page.name}, block {index + 1}", "exec"), namespace)
    pyplot.close("all")


def test_the_readme_runs_from_a_wheel_with_no_extras(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert (tmp_path / "site/jmp_scaling/py.typed").exists()
    hide = (
        "import sys; sys.modules.update(dict.fromkeys(['flax', 'tqdm', 'matplotlib', 'orbax']))\n"
    )
    program = hide + blocks(PAGES[0])[0] + "print(js.__file__)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    *lines, file = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True
    ).splitlines()
    assert file.startswith(str(tmp_path))
    assert float(re.search(r"loss ([\d.]+)", lines[-1])[1]) < 0.05


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
@pytest.mark.slow
def test_notebooks_run_and_are_committed_with_outputs(path):
    notebook = nbformat.read(path, 4)
    assert any(
        "image/png" in out.get("data", {})
        for cell in notebook.cells
        for out in cell.get("outputs", ())
    )
    assert path.stat().st_size < 300_000
    nbclient.execute(notebook, cwd=path.parent)


@pytest.mark.parametrize(
    "name", ["jmp_scaling", *(f"jmp_scaling.{x}" for x in ("nnx", "keras", "compat", "plot"))]
)
def test_every_public_name_is_documented(name):
    module = importlib.import_module(name)
    listed = re.findall(rf"^::: {name}\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(module.__all__)
    for item in (getattr(module, public) for public in module.__all__):
        assert item.__doc__ and not item.__doc__.startswith(f"{getattr(item, '__name__', '')}(")
    own = [
        k for k, v in vars(module).items() if getattr(v, "__module__", None) == name and k[0] != "_"
    ]
    assert set(own) <= set(module.__all__)


def test_imports_point_one_way_and_use_only_public_jax():
    rank = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
    for path in ROOT.glob("jmp_scaling/**/*.py"):
        source = path.read_text("utf-8")
        assert not re.search(r"jax\._src|jaxlib", source), path
        own = path.relative_to(ROOT / "jmp_scaling").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jmp_scaling."):
                other = node.module.split(".")[1]
                assert other == own or rank[other] < rank[own], (path, node.module)


def test_the_core_is_small_and_has_no_jaxpr_code():
    folders = [ROOT / "jmp_scaling" / name for name in LAYERS[: LAYERS.index("_jax")]]
    paths = [p for x in folders for p in (x.glob("*.py") if x.is_dir() else [x.with_suffix(".py")])]
    source = "".join(path.read_text("utf-8") for path in paths)
    assert 2000 < source.count("\n") < 4000
    assert not re.search(r"\.eqns\b|\.invars\b|Jaxpr", source)


def test_the_optional_modules_are_imported_on_first_use():
    program = "import jmp_scaling as js; js.nnx.autocast, js.plot.errors, js.compat.Policy"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
