"""How values are written in messages."""

from __future__ import annotations

import difflib
import re
import signal
import time
from collections.abc import Iterable, Mapping, Sequence


def quoted(value: object, limit: int = 60) -> str:
    """Show user input in a message: in quotes, printable and short."""
    text = str(value)
    if len(text) > limit:
        text = text[:limit] + "..."
    return f'"{printable(text)}"'


def plain_name(name: str) -> str:
    """Fit for a file's name."""
    return "".join(c if c.isascii() and (c.isalnum() or c in "._") else "-" for c in name)[:40]


def counted(number: int, noun: str) -> str:
    ending = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{'' if number == 1 else ending}"


def amount(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:,.1f} GiB"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours < 48 else f"{hours // 24} d {hours % 24} h"


def printable(text: str) -> str:
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def closest(word: str, known: Iterable[str]) -> list[str]:
    """The one that was probably meant, if any is near."""
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)


def format_ranges(numbers: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for number in sorted(set(numbers)):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in spans)


def listed(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def name_ranks(ranks: Iterable[int]) -> str:
    """For a message, as in: rank 2, or ranks 0-1,3."""
    numbers = set(ranks)
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {format_ranges(numbers)}"


def name_hosts(names: Sequence[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 5 else ""
    return ", ".join(names[: 4 if more else 5]) + more


def folded(texts: Mapping[str, str]) -> str:
    groups: dict[str, list[str]] = {}
    for host, text in texts.items():
        groups.setdefault(re.sub(rf"\b{re.escape(host)}\b", "<host>", text), []).append(host)
    lines = (f"  {name_hosts(h)}: {text if h[1:] else texts[h[0]]}" for text, h in groups.items())
    return "\n".join(lines)


def signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"


def status_of(code: int) -> int:
    """An exit code, or -N for a signal, as a shell would give it."""
    return code if code >= 0 else 128 - code


def describe_exit(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was killed by {signal_name(-code)}"


def clock(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
