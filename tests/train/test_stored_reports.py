"""Reports, settings and small states that commit 7203b5e pickled. Every release must open them."""

import dataclasses
import json
import pickle

import numpy as np
import pytest

import jmp_scaling as js
from tests.helpers import DATA

FOLDER = DATA / "format_1_reports"  # Never regenerate these.
# What that commit held in each object. An object is a dict of its "class" and its fields, and an
# array is a list of its dtype and its values.
RECORDED = json.loads((FOLDER / "values.json").read_text())


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((FOLDER / "reports.pkl").read_bytes())


def as_json(x, recorded):
    """Returns `x` in the form of `recorded`. Fields that a class has gained since are left out."""
    if dataclasses.is_dataclass(x) or hasattr(x, "_fields"):
        fields = {k: as_json(getattr(x, k), v) for k, v in recorded.items() if k != "class"}
        return {"class": type(x).__name__} | fields
    if isinstance(x, dict):
        return {str(k): as_json(v, recorded[str(k)]) for k, v in x.items()}
    if isinstance(x, tuple | list):
        return [as_json(*pair) for pair in zip(x, recorded, strict=True)]
    if isinstance(x, np.ndarray):
        return [x.dtype.name, x.tolist()]
    return np.dtype(x).name if isinstance(x, np.dtype | type) else x


@pytest.mark.parametrize("name", RECORDED)
def test_it_opens_with_the_same_values(stored, name):
    # Compared as text, since NaN is not equal to itself.
    assert json.dumps(as_json(stored[name], RECORDED[name])) == json.dumps(RECORDED[name])


def test_reports_print_and_can_be_pickled_again(stored):
    expected = {
        "explanation": ["model.py:5", "100.0% bfloat16", "no kernel for cpu"],
        "diagnosis": ["model.py:8", "base/values", "rules="],
        "tuning": ["'^out$': 'float32'", "0.195%"],
        "kernels": ["1 cuBLASLt, 2 Triton", "jit(f)/dot_general"],
    }
    for name, phrases in expected.items():
        text = str(stored[name])
        assert [phrase for phrase in phrases if phrase not in text] == []
        assert str(pickle.loads(pickle.dumps(stored[name]))) == text


def test_settings_equal_new_ones(stored):
    assert stored["policy"] == js.get_policy("mixed_nvfp4")
    assert stored["fp8_recipe"] == js.Fp8Recipe("row", 128)
    assert stored["config"] == js.LossScaleConfig(8, 4, 0.25, 10, 2, 1024, 3, False, False)
    assert stored["jmp_policy"] == js.compat.get_policy("p=f32,c=f16")


def test_every_public_class_is_in_a_stored_pickle():
    """A class that is added later needs a pickle too, in a new `format_*` folder."""
    opened = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            opened.add(kind := super().find_class(module, name))
            return kind

    for path in DATA.glob("format_*/*.pkl"):
        with path.open("rb") as file:
            Recorder(file).load()
    public = [getattr(module, name) for module in (js, js.compat) for name in module.__all__]
    # A `Monitor` follows a live run. Its `history` is a plain dict.
    assert {x for x in public if isinstance(x, type)} - opened == {js.Monitor}
