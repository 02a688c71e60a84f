"""The delegate: a process that keeps this node's entry on the board up to date.

It is apart from the supervisor because it imports torch, and because a call to the store can
block and cannot be cancelled. Messages come on stdin and go out on stdout, which are one socket.
"""

from __future__ import annotations

import contextlib
import os
import select
import time
from dataclasses import replace

from nodelaunch.elastic.board import Board, Member, Rules, Waited
from nodelaunch.elastic.liveness import Liveness
from nodelaunch.elastic.view import Seat, View
from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.host.network import gloo_warning, interfaces, is_loopback, source_for
from nodelaunch.node.channel import Inbox, Message, encode
from nodelaunch.plan.meeting import Meeting
from nodelaunch.plan.spec import Spec
from nodelaunch.report.outcome import Cause

_POLL = 0.05
_POLL_PER_NODE = 0.002  # the board grows with the nodes, and so do its readers
_REWRITE_AFTER = 600.0  # etcd forgets a value that is two hours old


class Delegate:
    def __init__(self, inbox: Inbox, line: int, setup: Message) -> None:
        from nodelaunch.elastic.store import Store

        self._inbox, self._line = inbox, line
        self._spec, self._meeting = Spec.from_argv(setup["argv"]), Meeting(*setup["meeting"])
        self._id, self._run_id = setup["id"], setup["run_id"]
        self._me = Member(setup["host"], setup["ranks"], "", "", self._meeting.node_rank)
        self._store = Store(self._meeting, self._run_id, self._spec.local_addr)
        self._rules = Rules(self._spec, self._meeting)
        self._liveness = Liveness(self._id, round(self._meeting.lost_after / self._meeting.beat))
        self._cause: Cause | None = None
        self._goodbye: Cause | None = None
        self._lost: list[str] = []
        self._progressed: int | None = None  # the round in which ours have, since the last beat
        self._has_joined = False
        self._board = Board(self._rules.terms)
        self._data = b""
        self._view = View()
        self._changed_at = self._joined_at = self._grown_at = time.monotonic()
        self._beat_due = 0.0

    def run(self) -> None:
        connected = False
        while True:
            pause = max(_POLL, _POLL_PER_NODE * len(self._board.nodes)) if connected else 0.2
            message = self._inbox.receive(pause if self._beat_due else 0)
            while message:
                self._take(message)
                message = self._inbox.receive(0)
            try:
                if not connected:
                    self._beat_due = time.monotonic()
                    self._connect()
                    connected = True
                self._update_board()
                self._beat()
            except LaunchError:
                raise
            except ImportError as error:
                raise LaunchError(f"{error}; etcd needs: pip install python-etcd") from None
            except (TypeError, AttributeError):  # a torch that we do not know; waiting cannot help
                raise
            except Exception as error:  # each backend has its own kinds
                connected = False
                gone = isinstance(error, ConnectionRefusedError) and self._has_joined
                self._send(trouble=str(error).partition("\n")[0][:200] or repr(error), gone=gone)

    def _take(self, message: Message) -> None:
        if "state" in message:
            self._me = replace(self._me, **message["state"])
            self._cause = Cause.from_json(message["cause"])
        self._goodbye = Cause.from_json(message.get("goodbye")) or self._goodbye
        self._progressed = message.get("progressed", self._progressed)

    def _connect(self) -> None:
        self._store.connect()
        address = source_for(self._store.address) or "127.0.0.1"
        if is_loopback(address) and not self._meeting.store_is_a_node:
            address = next(iter(interfaces()), address)
        address = self._spec.local_addr or address
        self._me = replace(self._me, address=address, store_address=self._store.address or address)

    def _update_board(self) -> None:
        while True:
            data, token = self._store.read() or (b"", None)
            board = Board.decode(data) if data else Board(self._rules.terms)
            self._observe(board, data)
            self._apply_rules(board)
            if (changed := board.encode()) == data or self._store.swap(changed, token):
                break
        self._observe(board, changed)
        self._lost, self._has_joined = [], True
        if (view := self._describe(board)) != self._view:
            self._view = view
            self._send(view=view)

    def _observe(self, board: Board, data: bytes) -> None:
        now = time.monotonic()
        if data != self._data:
            self._joined_at = now if board.joins != self._board.joins else self._joined_at
            self._grown_at = now if board.growths != self._board.growths else self._grown_at
            self._board, self._data, self._changed_at = replace(board), data, now

    def _apply_rules(self, board: Board) -> None:
        rules, id, now, clock = self._rules, self._id, time.time(), time.monotonic()
        if not self._has_joined and board.closed and not board.nodes:
            problem = f"the job {self._run_id} has already ended; give a new one a new --rdzv_id"
            raise LaunchError(problem, LAUNCH_FAILED)
        if self._goodbye:
            if self._store.is_ours:
                why = f"{self._goodbye.summary}; it held the rendezvous store, so the job ends"
                rules.close(board, self._goodbye._replace(summary=why))
            rules.remove(board, id, self._goodbye, orderly=True)
        elif not board.closed:
            if id not in board.nodes:
                rules.admit(board, id, replace(self._me, state="new"), now)
            rules.report(board, id, self._me, self._cause)
        for lost in self._lost:
            if member := board.nodes.get(lost):
                why = f"{member.host} is lost: no heartbeat for {self._meeting.lost_after:g} s"
                rules.remove(
                    board, lost, Cause("membership", LAUNCH_FAILED, why, now), orderly=False
                )
        joined_at = clock if board.joins != self._board.joins else self._joined_at
        rules.advance(board, Waited(clock - joined_at, clock - self._grown_at), now)
        if board.closed:
            board.nodes.pop(id, None)  # we know the end, so the store need not wait for us
        board.touches += clock - self._changed_at > _REWRITE_AFTER

    def _beat(self) -> None:
        if time.monotonic() < self._beat_due:
            return
        self._beat_due = time.monotonic() + self._meeting.beat
        self._store.count(f"beat.{self._id}", 1)
        ring = list(dict.fromkeys([*self._board.nodes, self._id]))
        self._lost = self._liveness.lost(ring, lambda id: self._store.count(f"beat.{id}"))
        round, progress = self._board.round, 0
        if self._spec.watches_for_hangs:
            progress = self._store.count(f"progress.{round}", int(self._progressed == round))
            self._progressed = None
        self._send(beat=(round, progress))

    def _describe(self, board: Board) -> View:
        seat = None
        if self._id in board.seated:
            place, sizes = board.seated.index(self._id), board.sizes
            seat = Seat(place, len(sizes), sum(sizes[:place]), sum(sizes), *board.master)
        others = board.nodes.keys() - {self._id}
        return View(
            round=board.round,
            running=bool(board.seated),
            seat=seat,
            ending=board.ending,
            patient=board.patient,
            restarts=board.restarts,
            pause=board.pause,
            closed=board.closed,
            verdict=board.verdict,
            hosts=[member.host for member in board.nodes.values() if member.state != "unfit"],
            is_awaited=bool(others) if self._store.may_be_ours else self._id in board.nodes,
            warning=self._view.warning or self._warning(seat),
        )

    def _warning(self, seat: Seat | None) -> str | None:
        is_new = seat != self._view.seat  # once a round, as it resolves a name
        if seat and seat.nodes > 1 and is_new and "GLOO_SOCKET_IFNAME" not in os.environ:
            own = self._me.address
            return gloo_warning(seat.master_addr if is_loopback(own) else own)
        return None

    def _send(self, **message: object) -> None:
        _send(self._line, message)


def _send(line: int, message: Message) -> None:
    with open(line, "wb", closefd=False) as out:
        out.write(encode(message))


def main() -> None:
    with contextlib.suppress(OSError):
        os.nice(-10)  # where we may: busy ranks must not starve the heartbeat
    line = os.dup(1)
    os.dup2(2, 1)  # what torch prints is not a message
    inbox = Inbox(0)
    try:
        Delegate(inbox, line, inbox.receive(None) or {}).run()
    except EOFError:
        os._exit(0)
    except LaunchError as error:
        _send(line, {"fatal": str(error), "status": error.status})
        select.select([], [], [])  # others may need our store; the supervisor ends us
