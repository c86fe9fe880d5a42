import sys

import pytest


@pytest.fixture
def call(monkeypatch, capsys):
    """Runs an example's `main` with arguments, and returns what it printed."""

    def run_main(module, *args):
        monkeypatch.setattr(sys, "argv", [module.__file__, *map(str, args)])
        module.main()
        return capsys.readouterr()

    return run_main
