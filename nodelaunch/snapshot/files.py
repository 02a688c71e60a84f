"""The helper process that writes a node's buffers to disk, and prunes the folder."""

from __future__ import annotations

import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from nodelaunch.control.lineage import to_prune
from nodelaunch.errors import LaunchError
from nodelaunch.protocol.codec import Decoder
from nodelaunch.protocol.snapshots import Copy, PruneOrder, WriteOrder
from nodelaunch.snapshot import archive, folder, steps


def write_step(order: WriteOrder) -> str:
    """Returns the folder's id. The folder is claimed anew, as it may have been removed."""
    claim, copy = folder.claim(order.folder, order.run, order.job), order.copy
    path = f"{order.folder}/{copy.folder}"
    missing = {
        rank: fd for rank, fd in order.buffers if not os.path.exists(f"{path}/{copy.file(rank)}")
    }
    if None in missing.values():
        raise LaunchError("it is neither in memory nor on disk any more")
    if missing:
        steps.make_step(order.folder, copy, order.lineage)
        _write_files(path, copy, {rank: fd for rank, fd in missing.items() if fd is not None})
    if not steps.why_incomplete(path, copy, range(copy.world or 1)):
        steps.mark_whole(order.folder, copy)
    return claim.id


def _write_files(path: str, copy: Copy, buffers: dict[int, int]) -> None:
    """Side by side. If one fails, none of them stays to fill the disk."""
    drafts = {rank: f"{path}/{copy.file(rank)}.{os.urandom(4).hex()}.partial" for rank in buffers}

    def write(rank: int) -> None:
        with open(drafts[rank], "wb") as file:
            archive.write_file(file, buffers[rank], copy.step)

    try:
        with ThreadPoolExecutor(min(len(buffers), 32)) as pool:
            list(pool.map(write, buffers))
        for rank, draft in drafts.items():
            os.replace(draft, f"{path}/{copy.file(rank)}")
        folder.sync_folder(path)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                os.unlink(draft)


def prune(order: PruneOrder) -> None:
    steps.mark_whole(order.folder, order.copy, order.used_by)
    found = steps.list_steps(order.folder)
    steps.remove_steps(order.folder, to_prune(found, order.copy, order.keep))


def main() -> None:
    order = Decoder().decode(sys.stdin.buffer.read())
    try:
        if isinstance(order, PruneOrder):
            prune(order)
            return
        if not order.is_urgent:
            os.nice(10)
        print(write_step(order))
    except OSError as error:
        sys.exit(error.strerror)
    except LaunchError as error:
        sys.exit(str(error))
