"""Parsers for the values of flags. Each raises ValueError with what it expected."""

from __future__ import annotations

import signal

from nodelaunch.plan.options import integer, nonempty
from nodelaunch.plan.worldinfo import MAX_LOCAL_RANKS, MAX_NODES


def unless_none(text: str) -> str | None:
    """DeepSpeed spells "off" as None."""
    return None if text == "None" else nonempty(text)


def address(text: str) -> str:
    bare = text.removeprefix("[").removesuffix("]")
    if not bare or not bare.isprintable() or " " in bare or bare.startswith("-"):
        raise ValueError("expected a host name or an IP address")
    return bare


def endpoint(text: str) -> tuple[str, int | None] | None:
    if not text.strip():
        return None
    host, colon, port = text.strip().rpartition(":")
    if not colon or text.endswith("]") or (":" in host and not host.endswith("]")):
        return address(text.strip()), None
    try:
        return address(host), integer(0, 65_535)(port)
    except ValueError:
        raise ValueError("expected HOST, HOST:PORT or [IPV6]:PORT") from None


def process_count(text: str) -> int | str:
    if text in ("auto", "cpu", "gpu"):
        return text
    if text == "xpu":
        raise ValueError("Intel GPUs cannot be counted without their runtime; expected a number")
    try:
        return integer(1, MAX_LOCAL_RANKS)(text)
    except ValueError as error:
        raise ValueError(f"{error}, or auto, cpu or gpu") from None


def node_range(text: str) -> tuple[int, int]:
    low, colon, high = text.partition(":")
    least, most = map(integer(1, MAX_NODES), (low, high if colon else low))
    if least > most:
        raise ValueError("expected N, or MIN:MAX with MIN no larger than MAX")
    return least, most


def settings(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise ValueError("expected KEY=VALUE,KEY=VALUE")
    return {key.strip(): value.strip() for key, _, value in pairs}


def signal_number(text: str) -> int:
    name = "SIG" + text.strip().upper().removeprefix("SIG")
    reserved = ("KILL", "STOP", "CHLD", "CONT", "TSTP", "PIPE", "SEGV", "BUS", "FPE", "ILL", "XFSZ")
    if name not in signal.Signals.__members__ or name[3:] in reserved:
        raise ValueError("expected a signal that can be forwarded, such as SIGUSR1")
    return signal.Signals[name]


def signal_numbers(text: str) -> frozenset[int]:
    return frozenset(map(signal_number, text.split(",")))


def null_handler(text: str) -> str:
    if text != "null":
        raise ValueError("torch's handlers do not run here, so use --log_dir; expected null")
    return text
