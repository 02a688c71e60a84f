"""A plan as --dry_run shows it."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterable, Sequence

from nodelaunch.config.ranges import format_ranges
from nodelaunch.plan.ranks import RankPlan
from nodelaunch.report.runrecord import rank_fields
from nodelaunch.wording import table


def plan_rows(ranks: Iterable[RankPlan]) -> list[Sequence[object]]:
    rows: list[Sequence[object]] = []
    for rank in ranks:
        cpus, nodes = (rank.binding.cpus, rank.binding.nodes) if rank.binding else ((), ())
        placement = (",".join(rank.devices), format_ranges(cpus), format_ranges(nodes))
        rows.append((rank.rank, rank.host, *(p or "-" for p in placement), shlex.join(rank.argv)))
    return rows


def show_plan(rows: Sequence[Sequence[object]], fields: Sequence[object], as_json: bool) -> str:
    if as_json:
        return json.dumps({"ranks": fields}, indent=2)
    return table([("rank", "host", "devices", "cores", "NUMA", "command"), *rows])


def show_ranks(ranks: Sequence[RankPlan], as_json: bool) -> str:
    return show_plan(plan_rows(ranks), [rank_fields(rank) for rank in ranks], as_json)
