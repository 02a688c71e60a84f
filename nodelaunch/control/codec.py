"""Messages as lines of JSON. A message is a named tuple, and "is" names its type."""

from __future__ import annotations

import json
from types import ModuleType
from typing import Any

from nodelaunch.control import (
    cachemessages,
    commands,
    events,
    evidence,
    news,
    phases,
    restarts,
    snapshotmessages,
)

VERSION = 7  # Raise it when two installs could no longer work together.
_MODULES = (cachemessages, commands, events, evidence, news, phases, restarts, snapshotmessages)


def encode(message: object) -> bytes:
    # "@" is escaped, so that no message contains the mark by which transport/frames.py finds one.
    return json.dumps(_plain(message), separators=(",", ":")).replace("@", "\\u0040").encode()


def _plain(value: object) -> object:
    if (names := getattr(value, "_fields", None)) is not None:
        fields = {name: _plain(getattr(value, name)) for name in names}
        return {"is": type(value).__name__.lower(), **fields}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


class Decoder:
    """Knows the events and commands, and the messages that `more` defines."""

    def __init__(self, *more: ModuleType) -> None:
        found = [v for module in (*_MODULES, *more) for v in vars(module).values()]
        kinds = (v for v in found if isinstance(v, type) and hasattr(v, "_fields"))
        self._kinds = {kind.__name__.lower(): kind for kind in kinds}
        self._json = json.JSONDecoder(object_hook=self._build)

    def decode(self, data: bytes | bytearray) -> Any:
        """Raises ValueError for what is no message."""
        try:
            return _frozen(self._json.decode(data.decode()))
        except (TypeError, RecursionError) as error:
            raise ValueError(f"not a message: {error!r}") from None

    def _build(self, fields: dict[str, Any]) -> object:
        if not (kind := self._kinds.get(fields.get("is", ""))):
            return fields
        # Unknown fields are ignored, so that an install of another version gets as far as its check
        # of VERSION, and can say what is wrong.
        return kind(**{name: _frozen(fields[name]) for name in kind._fields if name in fields})


def _frozen(value: object) -> object:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
