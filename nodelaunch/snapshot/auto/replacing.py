"""Replaces a framework's attributes for a while."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any


class Replacements(contextlib.ExitStack[bool | None]):
    """Closing it puts everything back."""

    def set(self, owner: object, name: str, value: object) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:  # An instance gets it from its class.
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original, and then the call's arguments."""
        self.set(owner, name, wrapped(getattr(owner, name), wrapper))

    def skip(self, owner: object, *names: str) -> None:
        for name in names:
            self.set(owner, name, lambda *_, **__: None)


def wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call
