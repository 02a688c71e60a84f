import json
import re

import pytest

from harness import need_torch, until

# All-reduces until told to finish. Each rank says which world it has formed.
REDUCES = """
    import json, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    host, size, step = os.uname().nodename, dist.get_world_size(), 0
    names = ("MASTER_ADDR", "MASTER_PORT", "GROUP_RANK", "ROLE_NAME", "TORCHELASTIC_RUN_ID")
    seen = {"rank": RANK, "size": size, "restarts": ATTEMPT, "argv": sys.argv[1:], "pid": os.getpid()}
    while True:
        finish = torch.tensor([int(os.path.exists(f"{MARKS}/finish"))])
        dist.all_reduce(finish)
        if step == 0:
            print("world", json.dumps(seen | {name: os.environ[name] for name in names}))
        if finish:
            break
        if os.path.exists(f"{MARKS}/crash-{host}"):
            os.unlink(f"{MARKS}/crash-{host}")
            raise ValueError(f"crash on {host}")
        step += 1
        time.sleep(0.05)
    dist.barrier()
    dist.destroy_process_group()
"""  # noqa: E501


class Elastic:
    """One elastic job on the testbed. Agents are known by their host's number."""

    def __init__(self, box, cluster):
        self.box, self.cluster, self.agents = box, cluster, {}
        self.script = box.script(REDUCES)
        self.endpoint = ["--rdzv_backend=c10d", "--rdzv_endpoint=node1"]
        self.conf = "keep_alive_interval=0.5,keep_alive_max_attempt=8,last_call_timeout=1"
        self.flags = ["--nnodes=2:3", "--preload=torch", "--grow_cooldown=0"]

    def start(self, *hosts, flags=()):
        for host in hosts:
            words = [*self.endpoint, f"--rdzv_conf={self.conf}", *self.flags, *flags, self.script]
            self.agents[host] = self.box.start(*words, via=self.cluster.on(f"node{host}"))

    def worlds(self, host):
        return [json.loads(text) for text in re.findall("world (.*)\n", self.agents[host].out)]

    def formed(self, size, *hosts, restarts=0):
        """Wait until these hosts all-reduce in one world. Returns what each sees."""

        def latest():
            assert all(self.agents[host].running for host in hosts), "an agent has ended"
            seen = [(self.worlds(host) or [{}])[-1] for host in hosts]
            wanted = (size, restarts, seen[0].get("MASTER_PORT"))
            same = all(
                (w.get("size"), w.get("restarts"), w.get("MASTER_PORT")) == wanted for w in seen
            )
            return same and seen

        return until(latest, f"a world of {size} on {hosts}")

    def finish(self, *hosts):
        self.box.mark("finish")
        assert [self.agents[host].wait() for host in hosts] == [0] * len(hosts)


@pytest.fixture
def elastic(box, own_cluster):
    need_torch()
    return Elastic(box, own_cluster)
