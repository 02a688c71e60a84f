import pytest

from harness import LAUNCHER, free_port

# Each rank says where it is and counts steps, until the mark "done". The mark "fail" fails one.
STEPS = """
    import nodelaunch, socket
    on(signal.SIGUSR1, lambda: mark(f"usr{RANK}"))
    print("rank", RANK, "on", socket.gethostname()); ready()
    step = 0
    while not os.path.exists(MARKS + "/done"):
        nodelaunch.heartbeat(step=(step := step + 1)); time.sleep(0.02)
        if RANK == 1 and os.path.exists(MARKS + "/fail"):
            os.unlink(MARKS + "/fail"); raise ValueError("out of tape")
"""


@pytest.fixture
def steps(box):
    return box.script(STEPS)


@pytest.fixture
def with_a_spare(box, steps, cluster, slurm_cluster):
    """Starts two nodes and a spare. Returns a runner of commands, and one that awaits the end."""

    def start(how, *flags):
        bed = slurm_cluster if how == "submit" else cluster
        flags = ["--nproc_per_node=1", "--max_restarts=3", *flags, steps]

        def on(host, *words):
            return box.spawn([*bed.on(host), *LAUNCHER, *words])

        def cli(*words):
            job = on("node3" if how == "elastic" else "login", *words)
            job.wait()
            return job

        jobs = []
        if how == "elastic":
            store = ["--rdzv_backend=c10d", f"--rdzv_endpoint=node1:{free_port()}", "--rdzv_id=x"]
            agent = ["--nnodes=2", "--log_dir=logs", *store, *flags]
            jobs = [on(host, *agent) for host in ("node1", "node2")]
            box.ready(2)
            jobs.append(on("node3", *agent))
            jobs[-1].await_text("as a spare")
        elif how == "run":
            jobs = [on("login", "run", "--host=node[1-3]", "--nnodes=2", "--log_dir=logs", *flags)]
        elif how == "detach":
            assert cli("run", "--detach", "--host=node[1-3]", "--nnodes=2", *flags).status == 0
        else:
            assert cli("submit", "--nodes=2", "--spare_nodes=1", *flags).status == 0
        box.ready(2)
        return cli, lambda: max(job.wait() for job in jobs or [cli("wait", "train.py")])

    return start
