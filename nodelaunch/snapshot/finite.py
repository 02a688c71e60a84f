"""Finds weights with NaN or infinite values in a filled buffer."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import groupby

import torch

from nodelaunch.snapshot.buffer import Buffer
from nodelaunch.snapshot.header import Entry

CHECKED_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_CHECKED_NAMES = {str(dtype).removeprefix("torch.") for dtype in CHECKED_DTYPES}
Form = tuple[str, tuple[int, ...]]


def is_finite(tensor: torch.Tensor) -> bool:
    """One pass, with no temporary tensor. Unlike a sum, the extremes cannot overflow."""
    return not tensor.numel() or bool(torch.stack(torch.aminmax(tensor)).isfinite().all())


def find_nonfinite(buffer: Buffer, numbers: Collection[int]) -> list[int]:
    """Which of these tensors. Neighbours are checked in one call, since this runs beside the
    script, and each call has to get the GIL back from it.
    """
    whole, entries, wanted = buffer.as_bytes(), buffer.entries, set(numbers)

    def are_finite(first: int, last: int) -> bool:
        span = whole[entries[first].offset : entries[last].offset + entries[last].size]
        return is_finite(span.view(getattr(torch, entries[first].dtype)))

    found = []
    for _, neighbours in groupby(range(len(entries)), lambda number: entries[number].dtype):
        run = [number for number in neighbours if number in wanted]
        if run and not are_finite(run[0], run[-1]):
            found += [number for number in run if not are_finite(number, number)]
    return found


class Matrices:
    """The state of a plain save() does not say what is a weight. It may hold infinite values on
    purpose, as in a mask or a best loss. So a weight is any tensor with two or more dimensions, if
    all of that dtype and shape were finite in the snapshot before.
    """

    def __init__(self) -> None:
        self._finite: set[Form] = set()
        self.loaded: Buffer | None = None  # The snapshot before, until it has been looked at.

    @staticmethod
    def numbers(entries: list[Entry]) -> Iterator[int]:
        for number, entry in enumerate(entries):
            if len(entry.shape) > 1 and entry.dtype in _CHECKED_NAMES:
                yield number

    def find_spoilt(self, buffer: Buffer) -> str:
        """Names a weight that is no longer finite, if there is one."""
        if self.loaded:
            self._finite, self.loaded = self._forms(self.loaded)[0], None
        finite, others = self._forms(buffer)
        if spoilt := others & self._finite:
            dtype, shape = min(spoilt)
            return f"a {dtype} tensor of shape {list(shape)}"
        self._finite = finite
        return ""

    def _forms(self, buffer: Buffer) -> tuple[set[Form], set[Form]]:
        """Those of which every tensor is finite, and the others."""
        entries = buffer.entries
        forms = {n: (entries[n].dtype, tuple(entries[n].shape)) for n in self.numbers(entries)}
        others = {forms[number] for number in find_nonfinite(buffer, forms)}
        return set(forms.values()) - others, others
