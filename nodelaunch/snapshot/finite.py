"""Finds weights with NaN or infinite values in a filled buffer."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from itertools import groupby

import torch

from nodelaunch.snapshot.buffer import Buffer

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


class NamedWeights:
    """The state of a plain save() does not say what is a weight, and may hold infinite values on
    purpose, as in a mask or a table of scores. So a weight is a tensor whose key has "weight" in
    it, as torch's layers name theirs, and whose like was finite in the snapshot before.
    """

    def __init__(self) -> None:
        self._finite: set[Form] = set()
        self.loaded: Buffer | None = None  # The snapshot before, until it has been looked at.

    def find_spoilt(self, buffer: Buffer, keys: Mapping[int, str]) -> str:
        """Names a weight that is no longer finite, if there is one. `keys` are by number."""
        forms = _forms(buffer, keys)
        nonfinite = find_nonfinite(buffer, forms)
        if self.loaded and nonfinite:
            before = _forms(self.loaded, range(len(self.loaded.entries)))
            self._finite = {*before.values()} - {
                before[n] for n in find_nonfinite(self.loaded, before)
            }
        self.loaded = None
        if spoilt := [number for number in nonfinite if forms[number] in self._finite]:
            return keys[spoilt[0]]
        self._finite = {*forms.values()} - {forms[number] for number in nonfinite}
        return ""


def _forms(buffer: Buffer, numbers: Iterable[int]) -> dict[int, Form]:
    entries = ((number, buffer.entries[number]) for number in numbers)
    return {n: (e.dtype, tuple(e.shape)) for n, e in entries if e.dtype in _CHECKED_NAMES}
