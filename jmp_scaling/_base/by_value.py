"""The base of the classes whose instances are settings, and so serve as keys of JAX's caches."""

import dataclasses
from typing import dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class ByValue:
    """Every subclass becomes a frozen dataclass, which is compared and hashed by its fields."""

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(cls, frozen=True, kw_only=kw_only)
