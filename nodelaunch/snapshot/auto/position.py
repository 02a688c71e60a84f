"""Where a plain DataLoader is in its epoch, and how a new one goes on from there.

A pass over a loader follows from the random generators as they were when it began, so it can be
begun again, and its first indexes dropped without loading them. What is loaded after that also
depends on the generators of whichever process loads it, so those are noted with each batch.
"""

from __future__ import annotations

import marshal
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader, get_worker_info

from nodelaunch.snapshot.auto.replacing import Replacements
from nodelaunch.snapshot.auto.training import note_progress

_BEFORE_THE_PASS = -1  # In the place of a batch's number.


def is_plain(loader: object) -> bool:
    own_iterator = getattr(type(loader), "_get_iterator", None)
    return own_iterator is DataLoader._get_iterator and not hasattr(loader, "load_state_dict")


class Position:
    def __init__(self, loader: Any, patches: Replacements, ahead: int = 1) -> None:
        """The framework fetches up to `ahead` batches before it trains on them."""
        self._loader = loader
        self._generators = list(_generators_of(loader))
        self.fetched = 0  # In this pass.
        self._at_start: dict[str, Any] = {}
        self._before = deque[tuple[int, bytes]](maxlen=ahead)  # Each with a batch's number.
        self._workers = defaultdict[int, deque[tuple[int, bytes]]](lambda: deque(maxlen=ahead + 1))
        self._saved: dict[str, Any] = {}  # Of the pass that is being resumed.
        self.skip = 0  # The batches that the next pass leaves out.
        patches.set(loader, "_get_iterator", self._make_iterator)

    def state(self, is_in_pass: bool) -> dict[str, Any]:
        """Between two passes, it has only what the next one takes over."""
        is_persistent = self._loader.persistent_workers
        if not is_in_pass:
            return self._start(with_globals=False) | {"is_reused": is_persistent}
        return self._at_start | {
            "fetched": self.fetched,
            "before": {**dict(self._before), self.fetched: _get_globals()},
            "after": {worker: list(states) for worker, states in self._workers.items()},
        }

    def resume(self, saved: dict[str, Any]) -> None:
        """With the next pass. Set `skip` too."""
        self._saved = saved

    def settle(self) -> bool:
        """Ends a resumption. Returns whether the loader has set the global generators to the state
        of the snapshot, which it does when it fetches the first batch that was still to come.
        """
        saved, self._saved, self.skip = self._saved, {}, 0
        return "before" in saved and not saved["before"]

    def _start(self, with_globals: bool) -> dict[str, Any]:
        lasting = self._workers.items() if self._loader.persistent_workers else ()
        return {
            "globals": _get_globals() if with_globals else b"",
            "generators": [generator.get_state() for generator in self._generators],
            "workers": {worker: states[-1][1] for worker, states in lasting if states},
        }

    # For the iterators

    def _make_iterator(self) -> Iterator[Any]:
        self._begin_pass(is_reused=False)
        loader, skip = self._loader, self.skip
        if loader.num_workers:
            loader.check_worker_number_rationality()
        iterator = (_InWorkers if loader.num_workers else _InProcess)(loader, self)
        if isinstance(loader.dataset, IterableDataset):  # Its batches have to be loaded.
            for _ in zip(range(skip), iterator, strict=False):
                note_progress()
        elif not loader.num_workers:
            self._drop_indexes(iterator)
        return iterator

    def _begin_pass(self, is_reused: bool) -> None:
        if saved := self._saved:
            if saved["globals"]:
                _set_globals(saved["globals"])
            for generator, state in zip(self._generators, saved["generators"], strict=False):
                generator.set_state(state)
        self._at_start = self._start(with_globals=True) | {"is_reused": is_reused}
        if saved:
            self._at_start |= {name: saved[name] for name in ("workers", "is_reused")}
        self.fetched = 0
        self._before.clear()
        self._workers.clear()
        for worker, state in self._workers_states().items():
            self._workers[worker].append((_BEFORE_THE_PASS, state))

    def _workers_states(self) -> dict[int, bytes]:
        """As they were before each worker's first batch that this pass loads."""
        states: dict[int, bytes] = dict(self._at_start["workers"])
        if not isinstance(self._loader.dataset, IterableDataset):
            for worker, history in self._saved.get("after", {}).items():
                if earlier := [state for batch, state in history if batch < self.skip]:
                    states[worker] = earlier[-1]
        return states

    def _undo_workers_seed(self) -> None:
        """The pass that is resumed has reused its workers, and so has drawn no seed for them."""
        if self._saved.get("is_reused"):
            _set_globals(self._at_start["globals"])
            for generator, state in zip(
                self._generators, self._at_start["generators"], strict=True
            ):
                generator.set_state(state)

    def _drop_indexes(self, iterator: Any) -> None:
        for _ in zip(range(self.skip), iterator._sampler_iter, strict=False):
            self.fetched += 1

    def _fetch(self, fetch: Callable[[], Any]) -> Any:
        if state := self._saved.get("before", {}).pop(self.fetched, None):
            _set_globals(state)
            self._saved["before"] = {
                n: s for n, s in self._saved["before"].items() if n > self.fetched
            }
        before = _get_globals()
        batch = fetch()
        self._before.append((self.fetched, before))
        self.fetched += 1
        return batch


class _InProcess(dataloader._SingleProcessDataLoaderIter):
    def __init__(self, loader: Any, position: Position) -> None:
        super().__init__(loader)
        self._position = position

    def _next_data(self) -> Any:
        return self._position._fetch(super()._next_data)


class _InWorkers(dataloader._MultiProcessingDataLoaderIter):
    def __init__(self, loader: Any, position: Position) -> None:
        self._position, self._is_new = position, True
        states = position._workers_states()
        with Replacements() as patches:
            patches.set(loader, "collate_fn", _Collate(loader.collate_fn))
            patches.set(loader, "worker_init_fn", _StartWorker(loader.worker_init_fn, states))
            super().__init__(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if first_iter:
            self._position._undo_workers_seed()
        else:
            self._position._begin_pass(is_reused=True)
        super()._reset(loader, first_iter)

    def _try_put_index(self) -> None:
        if self._is_new and not isinstance(self._dataset, IterableDataset):
            self._position._drop_indexes(self)
            for _ in range(self._position.fetched % self._num_workers):
                next(self._worker_queue_idx_cycle)  # Each batch goes to the worker that it had.
        self._is_new = False
        super()._try_put_index()

    def _next_data(self) -> Any:
        position = self._position
        batch, worker, state = position._fetch(super()._next_data)
        position._workers[worker].append((position.fetched - 1, state))
        return batch


# The next two are classes, as they are pickled for workers that are not forked.


class _Collate:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> tuple[Any, int, bytes]:
        worker = get_worker_info()
        assert worker
        return self._collate(samples), worker.id, _get_globals()


class _StartWorker:
    def __init__(self, start: Callable[[int], object] | None, states: dict[int, bytes]) -> None:
        self._start, self._states = start, states

    def __call__(self, worker: int) -> None:
        if self._start:
            self._start(worker)
        if worker in self._states:
            _set_globals(self._states[worker])


def _generators_of(owner: Any) -> Iterator[torch.Generator]:
    """Those of a loader, and of the samplers inside it."""
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, torch.Generator):
            yield value
        elif name.endswith("sampler"):
            yield from _generators_of(value)


def _get_globals() -> bytes:
    """The generators that data loading draws from, in a form that is quick to make and to send."""
    numpy_state: Any = numpy.random.get_state()
    _, keys, *rest = numpy_state
    torch_state = torch.get_rng_state().numpy().tobytes()
    return marshal.dumps((random.getstate(), keys.tobytes(), rest, torch_state), 2)


def _set_globals(state: bytes) -> None:
    python_state, keys, rest, torch_state = marshal.loads(state)
    random.setstate(python_state)
    numpy_state: Any = ("MT19937", numpy.frombuffer(keys, numpy.uint32), *rest)
    numpy.random.set_state(numpy_state)
    torch.set_rng_state(torch.frombuffer(bytearray(torch_state), dtype=torch.uint8))
