"""Training goes on as nodes fail, leave and join: real hosts, real all-reduces."""

import random
import re
import signal
import time

import psutil
import pytest

from cluster import await_nothing_left
from harness import TRAIN, alive, need_program, until, world_info
from standbys import await_standbys, install


def test_crash_restarts_all_nodes_with_one_count_until_the_budget_ends(elastic):
    elastic.flags += ["--nnodes=2", "--max_restarts=2"]
    elastic.start(2, flags=["--nproc_per_node=2"])  # before the store's host, and uneven
    elastic.agents[2].await_text("waiting for the rendezvous store at node1:29400")
    elastic.start(1)
    ports = {elastic.formed(3, 1, 2)[0]["MASTER_PORT"]}
    for restarts in (1, 2):
        elastic.box.mark("crash-node1")
        ports.add(elastic.formed(3, 1, 2, restarts=restarts)[0]["MASTER_PORT"])
    assert len(ports) > 1
    elastic.box.mark("crash-node1")
    for agent in elastic.agents.values():
        assert agent.wait() == 1
        assert " on node1 (pid" in agent.report and "ValueError: crash on node1" in agent.report
        assert "--max_restarts allows 2 restarts" in agent.err
    await_nothing_left(elastic.box)


def test_node_leaves_and_returns_without_using_a_restart(elastic):
    elastic.conf += ",keep_alive_max_attempt=1000"  # so only the goodbye can tell the others
    elastic.start(1, 2, 3)
    before = elastic.formed(3, 1, 2, 3)
    elastic.agents[2].signal(signal.SIGTERM)
    assert elastic.agents[2].wait() == 143
    after = elastic.formed(2, 1, 3)
    assert (before[0]["rank"] < before[2]["rank"]) == (after[0]["rank"] < after[1]["rank"])
    assert "node2 has left: stopped by SIGTERM" in elastic.agents[1].err
    elastic.start(2)
    assert elastic.formed(3, 1, 2, 3)[1]["rank"] == 2
    elastic.finish(1, 2, 3)


def test_power_loss_is_noticed_and_a_spare_steps_in(elastic):
    elastic.start(1, 2, 3)
    elastic.formed(3, 1, 2, 3)
    elastic.start(4)
    elastic.agents[4].await_text("as a spare")
    assert any(elastic.script in p.cmdline() for p in elastic.agents[4].supervisor.children())
    assert not elastic.worlds(4)
    elastic.cluster.control("crash", "node2")
    elastic.formed(3, 1, 3, 4)
    assert "node2 is lost: no heartbeat for 4 s" in elastic.agents[3].err
    elastic.finish(1, 3, 4)


@pytest.mark.slow
def test_node_that_is_cut_off_never_trains_on_and_rejoins(elastic):
    elastic.flags += ["--nnodes=1:3"]
    elastic.conf += ",read_timeout=200"
    elastic.start(1, 2, 3)
    rank = elastic.formed(3, 1, 2, 3)[2]["pid"]
    worlds = len(elastic.worlds(3))
    elastic.cluster.control("cut", "node3")
    elastic.formed(2, 1, 2)
    until(lambda: not alive(rank), "the cut-off rank to be stopped")
    elastic.agents[3].await_text("waiting for the rendezvous store")
    assert len(elastic.worlds(3)) == worlds
    elastic.cluster.control("heal", "node3")
    elastic.formed(3, 1, 2, 3)
    elastic.finish(1, 2, 3)


@pytest.mark.slow
def test_too_few_nodes_wait_say_so_and_exit_125(elastic):
    elastic.conf += ",join_timeout=20"
    elastic.start(1)
    assert elastic.agents[1].wait() == 125
    assert "waiting for more nodes: 1 of at least 2 are here (node1)" in elastic.agents[1].err
    assert "gave up after 20 s" in elastic.agents[1].err


@pytest.mark.parametrize("how", ["crash", "SIGTERM"])
@pytest.mark.slow
def test_loss_of_the_c10d_store_ends_every_node_with_the_cause(elastic, how):
    elastic.flags += ["--nnodes=1:2"]
    elastic.start(1, 2)
    elastic.formed(2, 1, 2)
    if how == "crash":
        elastic.cluster.control("crash", "node1")
    else:
        elastic.agents[1].signal(signal.SIGTERM)
    assert elastic.agents[2].wait() == 125
    assert "rendezvous store" in "".join(elastic.agents[2].err.splitlines()[-2:])
    await_nothing_left(elastic.box)


@pytest.mark.parametrize("how", ["crash", "cut"])
@pytest.mark.slow
def test_with_etcd_the_job_outlives_its_coordinator(elastic, how):
    url = "http://10.77.0.254:2379"
    etcd = [need_program("etcd"), "--enable-v2", "--data-dir=/run/etcd", "--logger=zap"]
    etcd += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}", "--log-level=error"]
    elastic.box.spawn([*elastic.cluster.on("login"), *etcd], cwd="/")
    elastic.endpoint = ["--rdzv_backend=etcd-v2", "--rdzv_endpoint=login", "--rdzv_id=job"]
    for host in (1, 2, 3):
        elastic.start(host, flags=[f"--node_rank={host - 1}"])
        elastic.agents[1].await_text("waiting for more nodes")  # so the coordinator is there
    elastic.formed(3, 1, 2, 3)
    elastic.cluster.control(how, "node1")
    assert elastic.formed(2, 2, 3)[0]["MASTER_ADDR"] == "10.77.0.2"
    if how == "cut":  # it comes back as one agent among others
        elastic.cluster.control("heal", "node1")
        elastic.formed(3, 1, 2, 3)
        elastic.finish(1)
    elastic.finish(2, 3)
    elastic.start(2)
    assert elastic.agents[2].wait() == 125 and "has already ended" in elastic.agents[2].err


def test_store_lives_until_the_last_node_is_done(elastic):
    elastic.flags = ["--nnodes=2"]
    source = "ready()\nif os.uname().nodename == 'node2': await_mark('go'); sys.exit(5)"
    elastic.script = elastic.box.script(source)
    elastic.start(1, 2)
    ranks = elastic.box.ready(2)
    until(lambda: sum(map(alive, ranks)) == 1)
    assert elastic.agents[1].running
    elastic.box.mark("go")
    assert [agent.wait() for agent in elastic.agents.values()] == [5, 5]
    assert " on node2 (pid" in elastic.agents[1].report


@pytest.mark.slow
def test_deepspeeds_flags_and_given_node_ranks(elastic):
    info = world_info({"node3": [0], "node1": [0]})
    elastic.endpoint = ["--master_addr=node3", "--master_port=29555", f"--world_info={info}"]
    elastic.flags = ["--enable_elastic_training", "--min_elastic_nodes=2", "--max_elastic_nodes=-1"]
    elastic.box.env["ELASTIC_RUN_ID"] = "run7"
    elastic.start(1, flags=["--node_rank=1"])
    elastic.start(3, flags=["--node_rank=0"])
    first, _ = elastic.formed(2, 3, 1)
    assert (first["rank"], first["argv"], first["MASTER_ADDR"]) == (0, [], "10.77.0.3")
    assert (first["ROLE_NAME"], first["TORCHELASTIC_RUN_ID"]) == ("trainer", "run7")
    elastic.box.mark("crash-node1")
    elastic.formed(2, 3, 1, restarts=1)
    elastic.finish(1, 3)


@pytest.mark.slow
def test_deepspeed_job_that_starts_on_one_host_can_grow(elastic):
    elastic.endpoint = ["--master_addr=node1"]
    elastic.flags = ["--enable_elastic_training", "--max_elastic_nodes=2", "--preload=torch"]
    elastic.start(1, flags=[f"--world_info={world_info({'node1': [0]})}", "--node_rank=0"])
    elastic.formed(1, 1)
    elastic.start(2, flags=[f"--world_info={world_info({'node2': [0]})}", "--node_rank=0"])
    assert [world["rank"] for world in elastic.formed(2, 1, 2)] == [0, 1]
    elastic.finish(1, 2)


@pytest.mark.slow
def test_unhealthy_node_stays_out_until_it_passes(elastic):
    elastic.flags += [
        "--health_check=! test -e marks/sick-$(hostname) || { echo ECC errors; false; }"
    ]
    elastic.box.mark("sick-node3")
    elastic.start(1, 2, 3)
    elastic.formed(2, 1, 2)
    elastic.agents[3].await_text("the health check on node3 exited with code 1: ECC errors")
    (elastic.box.path / "marks/sick-node3").unlink()
    elastic.formed(3, 1, 2, 3)
    elastic.finish(1, 2, 3)


@pytest.mark.parametrize("family", ["IPv4", "IPv6"])
def test_loopback_is_never_advertised(elastic, family):
    cluster = elastic.cluster
    elastic.flags = ["--nnodes=2"]
    elastic.script = elastic.box.script("dump()")
    expected = "10.77.0.1"
    if family == "IPv6":
        for host in (1, 2):
            cluster.output(
                f"node{host}", "ip", "addr", "add", f"fd00::{host}/64", "dev", "eth0", "nodad"
            )
        elastic.endpoint[1], expected = "--rdzv_endpoint=[fd00::1]:29400", "fd00::1"
    else:  # as Debian sets up a host's own name
        cluster.output(
            "node1",
            "mount",
            "--bind",
            elastic.box.write("hosts", "127.0.1.1 node1 localhost\n"),
            "/etc/hosts",
        )
    for host in (1, 2):
        elastic.start(host, flags=[f"--node_rank={host - 1}"])
    assert [agent.wait() for agent in elastic.agents.values()] == [0, 0]
    assert [seen["env"]["MASTER_ADDR"] for seen in elastic.box.dumps().values()] == [expected] * 2
    assert ("GLOO_SOCKET_IFNAME=eth0" in elastic.agents[1].err) == (family == "IPv4")


@pytest.mark.slow
def test_pause_of_the_whole_job_evicts_nobody(elastic):
    elastic.flags += ["--nnodes=2"]
    elastic.conf = "keep_alive_interval=0.2,keep_alive_max_attempt=8"
    elastic.start(1, 2)
    elastic.formed(2, 1, 2)
    tree = [p for a in elastic.agents.values() for p in psutil.Process(a.pid).children(True)]
    for process in tree:
        process.suspend()
    time.sleep(2)  # the pause itself, which is longer than the heartbeat's timeout
    for process in tree:
        process.resume()
    elastic.finish(1, 2)
    assert len(elastic.worlds(1)) == 1


@pytest.mark.soak  # it needs the machine to itself: other load would starve the agents for real
def test_busy_nodes_are_not_evicted(elastic):
    elastic.conf, elastic.flags = "last_call_timeout=60", ["--nnodes=1:2", "--nproc_per_node=16"]
    source = "await_all(); end = time.monotonic() + 7\nwhile time.monotonic() < end: pass"
    elastic.script = elastic.box.script(source)
    elastic.start(1, 2)
    assert [agent.wait() for agent in elastic.agents.values()] == [0, 0]
    assert all(agent.err.count("starting ranks") == 1 for agent in elastic.agents.values())


@pytest.mark.slow
def test_one_nodes_output_keeps_the_others_from_a_false_hang(elastic):
    elastic.flags = ["--nnodes=2", "--hang_timeout=4", "--first_progress_timeout=200"]
    source = (
        "print('up')\nfor _ in range(80):\n    time.sleep(0.1); RANK or print('.')\nready(); idle()"
    )
    elastic.script = elastic.box.script(source)
    elastic.start(1, 2)
    assert [agent.wait() for agent in elastic.agents.values()] == [124, 124]
    assert elastic.box.marked("ready0") and elastic.box.marked("ready1")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("events", [3, pytest.param(30, marks=pytest.mark.soak)])
@pytest.mark.slow
def test_training_survives_random_events(elastic, events):
    box, cluster, agents = elastic.box, elastic.cluster, elastic.agents
    box.env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    elastic.conf = "keep_alive_interval=0.3,keep_alive_max_attempt=8,read_timeout=300"
    elastic.flags += ["--preload=torch,torch._dynamo", "--max_restarts=30", "--max_node_drops=0"]
    elastic.flags += ["--restart_grace=0.5", "--grace=5", "--restart_backoff=0"]
    # The demo's training, which goes on until the test names its last step.
    elastic.script = box.script(f"""
        import runpy
        steps = open(MARKS + "/steps").read() if os.path.exists(MARKS + "/steps") else 10**6
        mark(os.uname().nodename)
        sys.argv[1:] = [f"--steps={{steps}}", "--checkpoint=lm.pt", "--every=5"]
        runpy.run_path({TRAIN!r}, run_name="__main__")
    """)
    elastic.start(1, flags=["--node_rank=0"])
    elastic.start(2, 3)

    def trains_on(size, since):
        def progressed():
            assert agents[1].running
            latest = agents[1].out[since:].rpartition("world of ")[2]
            return latest.startswith(f"{size},") and "loss" in latest

        until(progressed, f"training on {size} nodes")

    trains_on(3, 0)
    chance, away, crashes = random.Random(6), {}, 0
    for _ in range(events):
        since = len(agents[1].out)
        event = chance.choice(
            ["rank", "return", "return"] if away else ["rank", "leave", "cut", "crash"]
        )
        host = chance.choice([2, 3])
        if event == "rank":
            psutil.Process(
                box.pid(f"node{chance.choice([h for h in agents if h not in away])}")
            ).kill()
            crashes += 1
        elif event == "return":
            host, how = away.popitem()
            if how != "leave":
                cluster.control("heal" if how == "cut" else "boot", f"node{host}")
            if how != "cut":
                elastic.start(host)
        else:
            away[host] = event
            agents[host].signal(15) if event == "leave" else cluster.control(event, f"node{host}")
        trains_on(3 - len(away), since)

    starts = [int(step) for step in re.findall(r"from step (\d+)", agents[1].out)]
    assert starts == sorted(starts) and f"restart {crashes} of 30" in agents[1].err
    assert f"restart {crashes + 1} of" not in agents[1].err
    last = int(re.findall(r"step (\d+) loss", agents[1].out)[-1]) + 300
    (box.path / "marks/steps").write_text(str(last))
    psutil.Process(box.pid("node1")).kill()
    assert all(agent.wait() == 0 for host, agent in agents.items() if host not in away)
    assert f"step {last} loss" in agents[1].out
    for host in away:
        agents[host].signal(signal.SIGTERM)
    await_nothing_left(box)


@pytest.mark.slow
def test_spare_and_survivors_start_the_next_round_warm(elastic):
    box, agents = elastic.box, elastic.agents
    install(box, peft="", trl="RANK = os.environ.get('RANK')")
    box.script("""
        import peft, trl
        assert trl.RANK == str(RANK)
        mark(f"{os.uname().nodename}-{os.environ['MASTER_PORT']}", [peft.EARLY, trl.EARLY])
        await_mark("finish")
    """)
    elastic.flags = ["--nnodes=3", "--max_restarts=1"]
    for host in (1, 2, 3):
        elastic.start(host, flags=["--node_rank=0"] * (host == 1))
    for host in (1, 2, 3):
        await_standbys(agents[host])
    elastic.start(4)
    await_standbys(agents[4])
    assert "trl reads RANK, which is not known" in agents[4].err
    before = set(box.path.glob("marks/node*"))
    agents[2].signal(signal.SIGTERM)
    until(lambda: len(set(box.path.glob("marks/node*")) - before) == 3)
    after = {p.name[:5]: p.read_text() for p in set(box.path.glob("marks/node*")) - before}
    assert (after["node1"], after["node4"]) == ("[True, True]", "[True, False]")
    moved = "has read RANK, which has changed"
    if after["node3"] != "[True, True]":  # it has moved up
        agents[3].await_text(moved)
    elastic.finish(1, 3, 4)
