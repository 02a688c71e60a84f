"""The coordinator on a store: what an agent costs it, and what happens to a deposed one."""

import collections

from nodelaunch.control import commands as do
from nodelaunch.control import events as on
from nodelaunch.control.codec import encode
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.rendezvous import Rendezvous
from nodelaunch.transport.mailboxes import AgentMailbox
from nodelaunch.transport.messages import Term
from nodelaunch.transport.storeclient import ElectedCoordinator
from nodelaunch.transport.stores import FolderStore

SPEC = Spec()


class CountingStore(FolderStore):
    def __init__(self, folder):
        super().__init__(str(folder), 1)
        self.traffic = collections.Counter()

    def get(self, key):
        self.traffic.update(calls=1, bytes=len(value := super().get(key)))
        return value

    def set(self, key, value):
        self.traffic.update(calls=1, bytes=len(value))
        super().set(key, value)


def terms(nodes):
    return Rendezvous(nodes, nodes, None, True, beat=1, lost_after=5, required_node_timeout=10)


def join(store, term, name, nodes):
    mailbox, joined = AgentMailbox(term, name), on.Joined(name, None, 8, terms(nodes).limits(SPEC))
    mailbox.send(store, [on.Report(name, 1, joined), on.Report(name, 2, on.Ready(0, 20_000))])
    return mailbox


def starts(bulletin):
    return [o.command for o in (bulletin.orders if bulletin else ()) if type(o.command) is do.Start]


def test_an_agents_traffic_does_not_grow_with_the_job(tmp_path):
    traffic = []
    for nodes in (2, 200):
        store, own = (CountingStore(tmp_path / str(nodes)) for _ in range(2))
        mailbox = join(own, 1, "first", nodes)
        for number in range(1, nodes):
            join(store, 1, f"n{number}", nodes)
        ElectedCoordinator(SPEC, terms(nodes), Term(1), store).step(store, store, lambda news: None)
        assert starts(mailbox.receive(own))[0].place.size == 8 * nodes
        traffic.append(own.traffic)
    assert traffic[0]["calls"] == traffic[1]["calls"] < 5
    assert traffic[1]["bytes"] < traffic[0]["bytes"] + 30  # its numbers have more digits


def test_deposed_coordinator_starts_nothing(tmp_path):
    store = FolderStore(str(tmp_path), 1)
    old = ElectedCoordinator(SPEC, terms(1), Term(1, "a"), store)
    mailboxes = [join(store, term, "b", 1) for term in (1, 2)]
    store.claim("term/2", encode(Term(2, "b")))
    assert store.claim("term/2", encode(Term(2, "c"))) == encode(Term(2, "b"))
    new = ElectedCoordinator(SPEC, terms(1), Term(2, "b"), store)
    for leader in (old, new):
        leader.step(store, store, lambda news: None)
    assert [len(starts(mailbox.receive(store))) for mailbox in mailboxes] == [0, 1]
    assert (old.end, new.end) == ("resigned", "")


def test_successor_does_not_start_an_attempt_twice(tmp_path):
    store = FolderStore(str(tmp_path), 1)
    for term in (1, 2):
        mailbox = join(store, term, "b", 1)
        ElectedCoordinator(SPEC, terms(1), Term(term, "b"), store).step(
            store, store, lambda news: None
        )
        assert len(starts(mailbox.receive(store))) == (term == 1)
