"""Work that would block the loop, done in a child."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from nodelaunch.protocol.codec import Decoder, encode
from nodelaunch.system.kernel import nameless_file
from nodelaunch.system.spawn import fork
from nodelaunch.system.tree import Tree

T = TypeVar("T")


def in_background(tree: Tree, work: Callable[[], T], then: Callable[[T | None], object]) -> None:
    """`then` gets the result, which the codec must know, or None if the work failed."""

    def run() -> int:
        with open(1, "wb", closefd=False) as out:
            out.write(encode(work()))
        return 0

    def on_exit(code: int, _: object) -> None:
        with open(answer, "rb") as file:
            file.seek(0)
            result = Decoder().decode(file.read()) if code == 0 else None
        then(result)

    try:
        answer = nameless_file()
        tree.adopt(fork(run, (answer, answer, answer)), on_exit, is_helper=True)
    except OSError:
        then(None)
