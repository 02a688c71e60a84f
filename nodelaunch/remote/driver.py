"""The driver: makes the agents of many hosts behave like one local job."""

from __future__ import annotations

from collections import deque

from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.node.channel import Message
from nodelaunch.node.runtime import Runtime
from nodelaunch.plan.meeting import BUILT_IN, fewest_nodes
from nodelaunch.plan.runspec import RunSpec
from nodelaunch.remote.fleet import Fleet, Peer
from nodelaunch.remote.frames import Frame
from nodelaunch.remote.link import beat_interval
from nodelaunch.remote.relay import Relay
from nodelaunch.remote.stackrequests import StackRequests
from nodelaunch.report.hang import Stack, describe_stacks
from nodelaunch.report.hosts import describe_hosts
from nodelaunch.report.outcome import Cause
from nodelaunch.report.text import describe_cause

_NAMED_AFTER = 10.0
_STACKS_WAIT = 25.0


class Driver:
    def __init__(self, spec: RunSpec, fleet: Fleet, runtime: Runtime) -> None:
        self._spec, self._fleet, self._loop = spec, fleet, runtime.loop
        self._console, self._orders = runtime.console, runtime.orders
        self._relay = Relay(spec, fleet, runtime.console)
        self._interval = beat_interval(spec.lost_timeout)
        # With restarts or a rendezvous, the agents decide among themselves what a failure means.
        self._decides = not spec.wants_rendezvous
        self._cause: Cause | None = None  # the best explanation of this attempt's end
        self._attempt, self._reported = 0, -1
        self._result: Message | None = None  # what the agents have agreed on
        self._fatal: Cause | None = None  # why they cannot go on, though they would wait
        self._named: set[Peer] = set()
        self._said: deque[str] = deque(maxlen=256)
        self._hang: tuple[int, Cause] | None = None  # with its attempt
        self._progressed: int | None = None  # the attempt that has, since the last beat
        self._running = False
        self._beat()

    def run(self, requests: StackRequests) -> Cause | None:
        fleet, orders = self._fleet, self._orders
        fleet.on_frame, fleet.on_closed = self._on_frame, self._on_closed
        orders.on_stop.append(self._pass_on_stop)
        orders.on_signal.append(self._pass_on_signal)
        self._running = True
        fleet.send({"is": "go"})
        for peer in fleet.peers:
            if peer.closed:
                self._on_closed(peer)
        while fleet.open:
            self._loop.run_until(lambda: not fleet.open or self._hang or requests.asked)
            if self._hang:
                attempt, cause = self._hang
                cause = cause._replace(error=self._gather_stacks())
                fleet.send({"is": "hung", "attempt": attempt, "cause": cause})
                self._hang = None
            elif requests.asked:
                requests.asked = False
                requests.answer(self._gather_stacks())
        self._running = False
        return self._final_cause()

    def report(self, cause: Cause | None) -> None:
        console, result = self._console, self._result or {}
        self._relay.finish()
        if result.get("history"):
            (console.error if cause else console.info)(result["history"])
        if cause:
            if result.get("verdict"):
                console.error(f"no restart: {result['verdict']}")
            console.error(describe_cause(cause))
            fates = {peer.name: _fates(peer, cause) for peer in self._fleet.peers}
            console.error(f"by host:\n{describe_hosts(fates)}")

    def _final_cause(self) -> Cause | None:
        if self._decides:
            return self._cause
        if self._result and not self._orders.stop and not self._fatal:
            return Cause.from_json(self._result["cause"])
        return self._orders.stop or self._fatal or self._cause

    def _gather_stacks(self) -> str:
        peers = [peer for peer in self._fleet.peers if peer not in self._named]
        for peer in peers:
            peer.said.pop("stacks", None)
        self._fleet.send({"is": "stacks"})
        waiting = list(peers)

        def all_answered() -> bool:
            while waiting and ("stacks" in waiting[-1].said or waiting[-1].closed):
                waiting.pop()
            return not waiting

        self._loop.run_until(all_answered, _STACKS_WAIT)
        answers = (peer.said.pop("stacks", {}).get("stacks", ()) for peer in peers)
        return describe_stacks([Stack.from_json(stack) for answer in answers for stack in answer])

    def _on_frame(self, peer: Peer, frame: Frame) -> None:
        if peer in self._named:
            self._named.remove(peer)
            self._console.info(f"{peer.name} answers again")
        message = frame.message
        if not message:
            self._relay.show(peer, frame.fd, frame.output)
            return
        kind, cause = message["is"], Cause.from_json(message.get("cause"))
        if kind == "ping" and message["progressed"] is not None:
            self._progressed = max(self._progressed or 0, message["progressed"])
        elif kind == "say":
            is_current = peer.said.get("starting", {}).get("attempt") == self._attempt
            if is_current and message["text"].startswith("warning: restart "):
                self._report_attempt()
            self._say(peer, message["level"], message["text"])
        elif kind == "starting" and message["attempt"] > self._attempt:
            self._report_attempt()
            self._attempt, self._cause = message["attempt"], None
        elif kind == "hung" and cause:
            self._hang = self._hang or (message["attempt"], cause)
        elif kind == "ending" and cause and message["attempt"] == self._attempt:
            self._consider(cause, peer)
        elif kind == "result":
            self._on_result(peer, message, cause)

    def _report_attempt(self) -> None:
        """Once, before the first word about the next."""
        if self._cause and self._reported < self._attempt:
            self._reported = self._attempt
            self._console.error(describe_cause(self._cause))

    def _on_result(self, peer: Peer, message: Message, cause: Cause | None) -> None:
        if self._decides:
            if cause:
                self._consider(cause, peer)
        elif message["agreed"]:
            if self._result:
                return
            self._result = message
            # An agent that has not joined yet would wait for a store that is about to go.
            over = cause or Cause.now("launch", 0, "the job has ended")
            for late in (other for other in self._fleet.peers if "starting" not in other.said):
                self._stop_agents(over, late)
        elif cause and not (self._orders.stop or self._result or self._fatal):
            left = cause._replace(summary=f"the agent on {peer.name} has ended: {cause.summary}")
            self._console.warning(left.summary)
            self._go_on_without(peer, left)

    def _go_on_without(self, peer: Peer, cause: Cause) -> None:
        """Nobody will start a replacement, so the agents need not wait for one."""
        spec, peers = self._spec, self._fleet.peers
        left = sum(not (other.closed or "result" in other.said) for other in peers)
        had_store = peer is peers[0] and spec.rdzv_backend in BUILT_IN and not spec.rdzv_endpoint
        if (had_store or left < fewest_nodes(spec, len(peers))) and not self._fatal:
            self._fatal, self._relay.stopping = cause, True
            self._stop_agents(cause)

    def _stop_agents(self, cause: Cause, only: Peer | None = None) -> None:
        self._fleet.send({"is": "stop", "cause": cause, "signal": self._orders.stop_signal}, only)

    def _consider(self, cause: Cause, peer: Peer | None = None) -> None:
        """Causes count in their order of arrival, as the hosts' clocks need not agree."""
        if peer and cause.kind == "signal" and not self._orders.stop:
            cause = cause._replace(summary=f"the agent on {peer.name} was {cause.summary}")
        known = self._cause
        if not known or (known.secondhand and not cause.secondhand and not self._orders.stop):
            self._cause = cause
        if not known and self._decides:
            self._relay.stopping = True
            self._fleet.send({"is": "interrupt", "cause": cause})

    def _say(self, peer: Peer, level: str, text: str) -> None:
        """Every host says much the same, so one speaks for all."""
        if level == "info":
            is_news = peer is next((peer for peer in self._fleet.peers if not peer.closed), None)
        else:
            is_news = text not in self._said
            self._said.append(text)
        if is_news:
            self._console.say(level, f"{peer.name}: {text}")

    def _on_closed(self, peer: Peer) -> None:
        if "result" in peer.said:
            return
        said = f" ({peer.noise[-1]})" if peer.noise else ""
        lost = Cause.now("launch", LAUNCH_FAILED, f"{peer.name} is lost: {peer.closed}{said}")
        self._console.warning(lost.summary)
        self._stop_agents(lost, peer)
        self._consider(lost)
        if not (self._decides or self._result):
            self._go_on_without(peer, lost)

    def _pass_on_stop(self) -> None:
        cause = self._orders.stop
        assert cause
        self._relay.stopping = True
        self._stop_agents(cause)
        self._consider(cause)

    def _pass_on_signal(self, signum: int) -> None:
        self._fleet.send({"is": "signal", "signal": signum})

    def _beat(self) -> None:
        self._loop.after(self._interval, self._beat)
        self._fleet.send({"is": "ping", "progressed": self._progressed})
        self._progressed = None
        if self._running and not self._relay.is_paused():
            for peer in self._fleet.peers:
                if not peer.closed:
                    self._count_silence(peer)

    def _count_silence(self, peer: Peer) -> None:
        peer.silent_beats += 1
        silence, limit = peer.silent_beats * self._interval, self._spec.lost_timeout
        is_over = self._relay.stopping or self._result
        if silence > limit:
            self._fleet.give_up(peer, f"silent for {limit:g} s")
        elif silence > min(_NAMED_AFTER, limit / 2):
            if is_over:
                self._fleet.give_up(peer, f"silent; if it lives, it stops within {limit:g} s")
            elif peer not in self._named:
                self._named.add(peer)
                self._console.warning(
                    f"{peer.name} has been silent for {silence:.0f} s; "
                    f"it counts as lost after {limit:g} s (--lost_timeout)"
                )


def _fates(peer: Peer, cause: Cause) -> dict[str, list[int]]:
    if "result" not in peer.said:
        return {f"lost: {peer.closed}": []}
    found: dict[str, list[int]] = {}
    for fate, ranks in peer.said.get("ended", {}).get("fates", {}).items():
        for rank in ranks:
            found.setdefault("failed first" if rank == cause.rank else fate, []).append(rank)
    return found or {"ran no ranks": []}
