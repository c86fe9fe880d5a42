"""Reading the values in a model's config.json. A bad value exits with one line that names it."""

import json
import math
from typing import Any, NoReturn

Config = dict[str, Any]


def refuse(config: Config, key: str, expected: str) -> NoReturn:
    if key not in config:
        raise SystemExit(f"error: config.json lacks {key!r}. Add it, as {expected}.")
    raise SystemExit(
        f"error: config.json has {key!r}: {json.dumps(config[key])}, and this example needs "
        f"{expected}. Correct it, or try another --model."
    )


def number(config: Config, key: str, default: float | None = None) -> float:
    """Returns a positive number. `default` serves if the key is absent, but not if it is null."""
    value = config.get(key, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        refuse(config, key, "a number above 0")
    return value


def count(config: Config, key: str, default: int | None = None) -> int:
    """Returns a positive integer, also for 2.0. `default` serves if the key is absent or null."""
    value = default if config.get(key) is None else config[key]
    if type(value) not in (int, float) or value < 1 or value % 1:
        refuse(config, key, "a whole number above 0")
    return int(value)


def choice(config: Config, key: str, *allowed: Any) -> Any:
    """Returns one of the `allowed` values. The first is the default."""
    if (value := config.get(key, allowed[0])) not in allowed:
        refuse(config, key, " or ".join(map(json.dumps, allowed)))
    return value
