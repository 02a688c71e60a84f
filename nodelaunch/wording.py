"""How values are written in messages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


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
    import difflib

    return difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
