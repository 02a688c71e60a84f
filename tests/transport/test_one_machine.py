"""The rendezvous, with all of its agents on this machine."""

import shutil
import signal
import sys

import pytest

import nodelaunch

from harness import PEER_TORCH, ROOT, assert_refused, free_port, need_torch, world_info
from machines import write_sysroot

FAILS_ONCE = "dump(); sys.exit(RANK == 1 and ATTEMPT == 0)"
PLUG_IN = """
    from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, dynamic_rendezvous
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import create_rdzv_handler

    class Dynamic(dynamic_rendezvous.DynamicRendezvousHandler):
        def get_backend(self):
            return "mine"

    def dynamic():
        def create(params):
            backend, store = c10d_rendezvous_backend.create_backend(params)
            return Dynamic.from_backend(params.run_id, store, backend, params.min_nodes, params.max_nodes)
        return create

    def fixed():
        def create(params):
            handler = create_rdzv_handler(params)
            handler.get_backend = lambda: "mine"
            return handler
        return create
"""  # noqa: E501


@pytest.mark.parametrize("backend", ["static", "file", "dynamic", "fixed"])
def test_restart_across_nodes_on_each_backend(box, backend):
    need_torch()
    flags = [f"--master_port={free_port()}"]
    if backend == "file":
        flags = ["--rdzv_backend=c10d", "--rdzv_endpoint=store", "--rdzv_conf=store_type=file"]
    elif backend != "static":
        need_torch(PEER_TORCH)  # old versions load no plug-ins
        box.write("site/plug_in.py", PLUG_IN)
        box.write("site/p-1.dist-info/METADATA", "Name: p\nVersion: 1\n")
        entry = f"[torchrun.handlers]\nmine = plug_in:{backend}\n"
        box.write("site/p-1.dist-info/entry_points.txt", entry)
        box.env["PYTHONPATH"] = str(box.path / "site")
        flags = ["--rdzv_backend=mine", f"--rdzv_endpoint=localhost:{free_port()}"]
    flags += ["--nnodes=2", "--max_restarts=1", box.script(FAILS_ONCE)]
    jobs = [box.start(f"--node_rank={node}", *flags) for node in (0, 1)]
    assert [job.wait() for job in jobs] == [0, 0]
    assert [seen["env"]["TORCHELASTIC_RESTART_COUNT"] for seen in box.dumps().values()] == ["1"] * 2
    assert not box.leftovers()


@pytest.mark.parametrize(
    ("is_host", "said"), [(0, "the rendezvous store"), (1, "more nodes"), (1, None)]
)
def test_signal_ends_an_agent_in_any_state(box, is_host, said):
    need_torch()
    flags = ["--rdzv_backend=c10d", f"--rdzv_endpoint=localhost:{free_port()}"]
    job = box.launch(1, "ready()", "--nnodes=2:3", f"--rdzv_conf=is_host={is_host}", *flags)
    job.await_text(f"waiting for {said}") if said else job.supervisor
    job.signal(signal.SIGINT)
    assert job.wait() == 130
    assert not box.leftovers() and "Traceback" not in job.err


def test_without_torch_the_extra_is_named(box):
    command = [sys.executable, "-S", "-m", "nodelaunch", "--nnodes=1:2", box.script("ready()")]
    (box.path / "nodelaunch").symlink_to(*nodelaunch.__path__)  # the only package that it finds
    assert_refused(box, box.spawn(command), ".[torch]")


@pytest.mark.parametrize(
    ("flag", "phrase"),
    [
        ("--rdzv_backend=etcd", "use etcd-v2"),
        ("--rdzv_backend=zookeeper", "is not registered"),
        ("--rdzv_conf=join_timeout=soon", "--rdzv_conf join_timeout: expected"),
        ("--node_unit=4", "no multiple from 2 to 3"),
    ],
)
def test_bad_terms(box, flag, phrase):
    need_torch()
    assert_refused(box, box.start("--nnodes=2:3", flag, box.script("ready()")), phrase)


def test_failed_health_check_ends_a_single_node_job(box):
    job = box.launch(1, "ready()", "--health_check=sleep 280", "--health_check_timeout=0.1")
    assert_refused(box, job, "did not end within 0.1 s", status=125)
    assert not box.leftovers()


def test_deepspeeds_elastic_mode_passes_on_the_dlts_variables(box):
    write_sysroot(box.path / "root")
    box.write("root/dlts-runtime/env/pod.env", "export FC_TASK_INDEX=3\nexport OTHER=1\n")
    flags = [f"--world_info={world_info({'a': [0]})}", "--enable_elastic_training"]
    assert box.run(*flags, box.script("dump()"), env={"NODELAUNCH_SYSROOT": "root"}).status == 0
    env = box.dumps()[0]["env"]
    assert (env["FC_TASK_INDEX"], env["TORCHELASTIC_MAX_RESTARTS"]) == ("3", "100")
    assert env["NCCL_ASYNC_ERROR_HANDLING"] == "1" and "OTHER" not in env


@pytest.mark.parametrize("odd", ["first", "second"])
def test_agents_of_two_versions_at_one_store_say_so(box, odd):
    need_torch()
    shutil.copytree(ROOT / "nodelaunch", box.path / "other/nodelaunch")
    codec = box.path / "other/nodelaunch/control/codec.py"
    codec.write_text(f"{codec.read_text()}VERSION += 1\n")
    envs = [{"PYTHONPATH": str(box.path / "other")}, {}][:: 1 if odd == "first" else -1]
    flags = ["--nnodes=2", "--rdzv_backend=c10d", f"--rdzv_endpoint=localhost:{free_port()}"]
    first = box.start(*flags, box.script("ready()"), env=envs[0])
    first.await_text("waiting for more nodes")
    second = box.start(*flags, "train.py", env=envs[1])
    assert second.wait() == 125 and "another version of nodelaunch" in second.err
    assert first.running and not box.marked("ready0")
