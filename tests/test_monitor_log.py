import io
import itertools
import sys

import numpy as np
import pytest

import jmp_scaling as js


def output(monkeypatch, is_terminal):
    """Returns what 500 steps write, on a clock that advances whenever tqdm reads it."""
    stream, clock, one = io.StringIO(), itertools.count(0, 0.2), np.float32(1)
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    monkeypatch.setattr("jmp_scaling._monitor._READ_EVERY_SECONDS", -1)
    with js.Monitor(500, description="run") as monitor:
        for _ in range(500):
            monitor.update(js.StepMetrics(one, None, one > 0, one, one, np.int32(0)))
    return stream.getvalue()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_file_gets_a_few_lines_and_a_terminal_a_bar(monkeypatch, is_terminal):
    text = output(monkeypatch, is_terminal)
    assert ("\r" in text) == is_terminal
    lines = text.splitlines()
    assert len(lines) > 100 if is_terminal else 3 < len(lines) < 8
    assert "500/500" in lines[-1] and "loss=1, scale=1, skips=0" in lines[-1]
