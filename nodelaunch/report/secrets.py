"""Keeps secrets in the environment out of everything that the launcher writes."""

from __future__ import annotations

from collections.abc import Mapping

_MARKS = ("TOKEN", "SECRET", "PASSW", "PASSPHRASE", "CREDENTIAL", "APIKEY", "PRIVATE")
_WORDS = {"KEY", "PASS", "AUTH", "PAT", "COOKIE", "JWT", "DSN", "WEBHOOK"}


def is_secret(name: str) -> bool:
    name = name.upper().replace("TOKENIZER", "").replace("TOKENS", "")
    return any(mark in name for mark in _MARKS) or not _WORDS.isdisjoint(name.split("_"))


def redact(text: str, environ: Mapping[str, str]) -> str:
    secrets = {}
    for name, value in environ.items():
        if is_secret(name):
            secrets.update(dict.fromkeys(value.splitlines(), name))
        elif "://" in value and "@" in value:  # scheme://user:password@host
            secrets[value.partition("://")[2].rpartition("@")[0].partition(":")[2]] = name
    for value in sorted(secrets, key=len, reverse=True):
        if len(value) >= 6:  # a shorter one is a setting, and would match all over the text
            text = text.replace(value, f"<{secrets[value]}>")
    return text
