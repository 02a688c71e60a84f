"""Finds the slow device or link in the timings of `nodelaunch check`."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_SLOW_GPU = 0.8  # of the median of its kind; sound ones differ by a few percent
_SLOW_CPU = 0.4  # cores are shared, and their clocks vary
_SLOW_LINK = 0.4  # of the fastest, as one slow host slows two of what may be only three links


class Matmul(NamedTuple):
    host: str
    rank: int
    device: str  # such as cuda:3
    model: str
    flops: float


class Slow(NamedTuple):
    kind: str  # "device" or "link"
    hosts: tuple[str, ...]
    rank: int | None
    summary: str


def find_slow_devices(timings: Sequence[Matmul]) -> Iterator[Slow]:
    for model in dict.fromkeys(timing.model for timing in timings):
        alike = [timing for timing in timings if timing.model == model]
        usual = statistics.median_high(timing.flops for timing in alike)
        for host, rank, device, _, flops in alike:
            if flops < usual * (_SLOW_CPU if device == "cpu" else _SLOW_GPU):
                speed = f"multiplies matrices at {flops / usual:.0%} of the usual speed"
                yield Slow("device", (host,), rank, f"{device} of {host} (rank {rank}) {speed}")


def find_slow_links(rates: Mapping[tuple[str, str], float]) -> Iterator[Slow]:
    """`rates` are between each host and the next, in a ring. A host with two slow links is slow."""
    best = max(rates.values(), default=0)
    slow = {pair: rate for pair, rate in rates.items() if rate < best * _SLOW_LINK}
    hosts = [host for host, _ in slow if any(host == other for _, other in slow)]
    for host in hosts:
        share = max(rate for pair, rate in slow.items() if host in pair) / best
        speed = f"all-reduces with both its neighbours at {share:.0%} of the best speed"
        yield Slow("link", (host,), None, f"{host} {speed}")
    for pair, rate in slow.items():
        if not set(pair).intersection(hosts):
            speed = f"all-reduces at {rate / best:.0%} of the best speed"
            yield Slow("link", pair, None, f"the link between {' and '.join(pair)} {speed}")
