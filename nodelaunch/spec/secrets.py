"""Keeps secrets in the environment out of everything that the launcher writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

T = TypeVar("T")
_MARKS = ("TOKEN", "SECRET", "PASSW", "PASSPHRASE", "CREDENTIAL", "APIKEY", "PRIVATE")
_WORDS = {"KEY", "PASS", "AUTH", "PAT", "COOKIE", "JWT", "DSN", "WEBHOOK"}
_FIXED = {"event", "kind", "level", "state"}


def is_secret(name: str) -> bool:
    name = name.upper().replace("TOKENIZER", "").replace("TOKENS", "")
    return any(mark in name for mark in _MARKS) or not _WORDS.isdisjoint(name.split("_"))


def redact(text: str, environ: Mapping[str, str]) -> str:
    secrets = {}
    for name, value in environ.items():
        if is_secret(name):
            secrets.update(dict.fromkeys([*value.splitlines(), repr(value)[1:-1]], name))
        elif "://" in value and "@" in value:  # scheme://user:password@host
            secrets[value.partition("://")[2].rpartition("@")[0].partition(":")[2]] = name
    for value in sorted(secrets, key=len, reverse=True):
        if len(value) >= 6:  # a shorter one is a setting, and would match all over the text
            text = text.replace(value, f"<{secrets[value]}>")
    return text


def redact_arguments(argv: Sequence[str]) -> list[str]:
    """The values of flags such as --wandb_key."""

    def hides(flag: str, value: str) -> bool:
        is_value = len(value) >= 6 and not value.startswith("-")
        return is_value and flag.startswith("-") and is_secret(flag.replace("-", "_"))

    words = []
    for before, word in zip(["", *argv], argv, strict=False):
        flag, _, value = word.partition("=")
        if hides(flag, value):
            word = f"{flag}=<hidden>"
        words.append("<hidden>" if "=" not in before and hides(before, word) else word)
    return words


def redact_fields(value: T, environ: Mapping[str, str]) -> T:
    """The same for a message or a JSON value, but for the fixed words that programs act on."""
    secrets = {name: text for name, text in environ.items() if is_secret(name) or "@" in text}

    def walk(value: Any) -> Any:
        if isinstance(value, str):
            return redact(value, secrets)
        if hasattr(value, "_asdict"):
            return type(value)(**walk(value._asdict()))
        if isinstance(value, dict):
            return {name: item if name in _FIXED else walk(item) for name, item in value.items()}
        return tuple(map(walk, value)) if isinstance(value, list | tuple) else value

    return cast(T, walk(value)) if secrets else value
