"""Reads what worker/compiling.py has noted in the ranks of the present attempt."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import NamedTuple

from nodelaunch.spec.plan import RankPlan


class CompileNote(NamedTuple):
    kind: str
    stamp: str
    path: str


def read_notes(ranks: Iterable[RankPlan]) -> list[CompileNote]:
    notes: list[CompileNote] = []
    for rank in ranks:
        with contextlib.suppress(OSError), open(f"{rank.state_file}.compiles", "rb") as file:
            whole = os.fsdecode(file.read()).split("\0")[:-1]
            notes += (CompileNote(*note.split(" ", 2)) for note in whole)
    return notes
