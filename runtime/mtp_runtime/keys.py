"""Checked reads from a checkpoint's config or metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError


class Keys:
    """Typed reads from a file's keys. Sizes are bounded, so that none can exhaust time or memory."""

    def __init__(self, values: Mapping[str, Any], origin: Path) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.origin = origin

    def refuse(self, key: str, wanted: str) -> MtpError:
        found = f"is {self.values[key]!r:.60}" if key in self.values else "is missing"
        return MtpError(f"{self.origin}: {key} {found}; it must be {wanted}")

    def size(self, key: str, default: int | None = None, most: int = 4096, least: int = 1) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.refuse(key, f"a whole number from {least} to {most}")
        return value

    def width(self, key: str, default: int | None = None) -> int:
        return self.size(key, default, most=2**16)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < 1e30:
            raise self.refuse(key, "a positive number")
        return float(value)

    def switch(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, default, not default))

    def section(self, key: str) -> dict[str, Any]:
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self.refuse(key, "an object")
        return value

    def choice(self, key: str, *supported: Any) -> Any:
        """The key's value, which must be one of `supported`. The first is the default."""
        if self.values.get(key, supported[0]) not in supported:
            raise self.refuse(key, f"{' or '.join(map(repr, supported))}, as nothing else is supported")
        return self.values.get(key, supported[0])
