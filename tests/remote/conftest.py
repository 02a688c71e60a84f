import pytest

from harness import LAUNCHER

UNEVEN = "node1 slots=2\nnode2 slots=1\nnode3 slots=1\n"


def runner(box, cluster):
    box.write("hosts", UNEVEN)

    def start(*words, command="run", hosts=("--hostfile", "hosts"), **options):
        return box.spawn([*cluster.on("login"), *LAUNCHER, command, *hosts, *words], **options)

    start.cluster = cluster
    return start


@pytest.fixture
def run(box, cluster):
    return runner(box, cluster)


@pytest.fixture
def run_with_slurm(box, slurm_cluster):
    return runner(box, slurm_cluster)


@pytest.fixture
def run_destructively(box, own_cluster):
    return runner(box, own_cluster)
