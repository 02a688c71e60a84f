import pytest

from harness import LAUNCHER


@pytest.fixture(autouse=True)
def on_cpus(box):
    box.env["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def run(box, cluster):
    return lambda *words: box.spawn([*cluster.on("login"), *LAUNCHER, "run", *words])
