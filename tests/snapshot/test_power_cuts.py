"""A job that keeps losing the power of a random node ends bit for bit as an undisturbed one."""

import json
import os
import random
import re
import time

import pytest
from snapshotjobs import ONE_IMPORT_OF_ALL, PARALLEL

from cluster import Cluster
from harness import need_program, until

HOSTS = ("node1", "node2", "node3")
FLAGS = ["--nnodes=2", "--nproc_per_node=2", "--max_restarts=1000", "--max_node_drops=0"]
FLAGS += ["--rdzv_backend=etcd-v2", "--rdzv_endpoint=login", "--rdzv_id=job", "--restart_backoff=0"]
FLAGS += ["--rdzv_conf=keep_alive_interval=0.4,keep_alive_max_attempt=7,last_call_timeout=0.2"]
FLAGS += ["--snapshot_overhead=20", "--no_standby", ONE_IMPORT_OF_ALL]
# With this ballast and this rate, a replica is on its way most of the time.
BALLAST, RATE = "--ballast=1", ["tbf", "rate", "60mbit", "burst", "64k", "latency", "20ms"]


class Job:
    """Two nodes and a spare, with etcd on a host that stays."""

    def __init__(self, box, cluster, training):
        self.box, self.cluster, self.agents, self.all_agents = box, cluster, {}, []
        self.words = [*FLAGS, *training, "--pause=0.25", BALLAST, "--until=last"]
        url = "http://10.77.0.254:2379"
        etcd = [need_program("etcd"), "--enable-v2", "--data-dir=/run/etcd", "--logger=zap"]
        etcd += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        box.spawn([*cluster.on("login"), *etcd, "--log-level=error"], cwd="/")
        for host in HOSTS:
            self.start(host)

    def start(self, host):
        self.cluster.output(host, "tc", "qdisc", "add", "dev", "eth0", "root", *RATE)
        self.agents[host] = self.box.start(*self.words, via=self.cluster.on(host))
        self.all_agents.append(self.agents[host])

    def text(self):
        return "".join(agent.out + agent.err for agent in self.all_agents)

    def starts(self):
        """The step that each attempt has started from, in order."""
        return sorted(map(int, re.findall(r"rank 0 of 4 on \S+ from step (\d+)", self.text())))

    def await_replica(self, above):
        """Returns the protected step."""

        def protected():
            host, agent = self.chosen_agent()
            via = self.cluster.on(host)
            listing = self.box.run("snapshots", agent.pid, "--json", via=via)
            self.box.jobs.remove(listing)
            steps = json.loads(listing.out)["snapshots"] if listing.status == 0 else []
            return [s["step"] for s in steps if "replica" in s["where"] and s["step"] > above]

        return until(protected, f"a replica of a step above {above}", pause=0.7)[0]

    def chosen_agent(self):
        assert all(agent.running for agent in self.agents.values())
        return min(self.agents.items(), key=lambda item: self.all_agents.index(item[1]))

    def members(self):
        latest = {
            host: max(map(int, re.findall(r"\(attempt (\d+)", agent.err)), default=-1)
            for host, agent in self.agents.items()
        }
        return sorted(sorted(latest, key=latest.get)[1:])


@pytest.mark.timeout(3600)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "cuts"),
    [("pp", 1), *(pytest.param(layout, 100, marks=pytest.mark.soak) for layout in ("fsdp", "pp"))],
)
def test_power_cuts_change_no_bit(box, layout, cuts):
    chance, training = random.Random(cuts), [PARALLEL, layout, 10**9, "--dropout=0.1"]
    with Cluster(len(HOSTS)) as cluster:
        job, lost = Job(box, cluster, training), []
        protected = job.await_replica(0)
        for number in range(cuts):
            time.sleep(chance.uniform(0, 0.6))  # the random moment
            attempts, victim = len(job.starts()), chance.choice(job.members())
            reached = max(map(int, re.findall(r"step (\d+) loss", job.text())))
            cluster.control("crash", victim)
            cluster.control("boot", victim)
            job.start(victim)
            until(lambda n=attempts: len(job.starts()) > n, "the next attempt", pause=0.2)
            resumed = job.starts()[-1]
            assert resumed >= protected
            lost.append(max(reached - resumed, 0))
            protected = job.await_replica(resumed)
            print(f"cut {number + 1}, of {victim}: from step {reached} back to {resumed}")
        last = max(map(int, re.findall(r"step (\d+) loss", job.text()))) + 8
        os.rename(box.write("next", str(last)), box.path / "last")
        assert [job.agents[host].wait() for host in job.members()] == [0, 0]

    text = job.text()
    assert "from a partner" in text and "from disk" not in text and "is lost, and" not in text
    calm = box.start("--nproc=4", ONE_IMPORT_OF_ALL, *training, "--until=last")
    assert calm.process.wait(1000) == 0
    ends = [sorted(re.findall(r"rank \d ends at .*", each)) for each in (text, calm.out)]
    assert ends[0] == ends[1] and len(ends[0]) == 4
    print(f"{cuts} cuts in {last} steps; steps lost: mean {sum(lost) / cuts:.1f}, most {max(lost)}")
