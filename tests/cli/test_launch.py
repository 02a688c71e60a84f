"""nodelaunch.launch() runs a function on every rank: from a test, a script and a notebook."""

import multiprocessing
import os
import signal
import sys
import threading

import pytest

import nodelaunch

from harness import PATIENCE, alive, need_torch, until


@pytest.fixture(autouse=True)
def in_the_box(box, monkeypatch):
    monkeypatch.chdir(box.path)
    monkeypatch.setenv("NODELAUNCH_STATE_DIR", box.env["NODELAUNCH_STATE_DIR"])


def rank():
    return int(os.environ["RANK"])


def test_results_come_back_by_rank(box, capsys):
    def scaled(factor):
        print("hello from", rank())
        assert factor
        return rank() * factor

    assert nodelaunch.launch(scaled, (10,), nproc_per_node=3) == {0: 0, 1: 10, 2: 20}
    assert "hello from 2\n" in capsys.readouterr().out and not box.leftovers()
    assert nodelaunch.launch(sys.exit, nproc_per_node=1) == {0: None}


def test_pipe_is_refused_with_advice():
    with pytest.raises(nodelaunch.LaunchError, match="Manager"):
        nodelaunch.launch(print, multiprocessing.Pipe())


def test_function_may_use_what_it_could_under_spawn(box):
    need_torch((2, 1))
    source = """
        import multiprocessing, nodelaunch, torch, torch._dynamo
        def train(shared, view, copied, queue):
            torch.backends.cudnn.benchmark = torch._dynamo.config.verbose = True
            shared[RANK_OF()], copied[0] = 1 + RANK_OF(), 9
            view += RANK_OF()
            queue.put(torch.backends.cudnn.benchmark)
        RANK_OF = lambda: int(os.environ["RANK"])
        shared, copied = torch.zeros(3, dtype=torch.int16).share_memory_(), torch.zeros(1)
        try: nodelaunch.launch(print, (multiprocessing.Queue(),))
        except nodelaunch.LaunchError as error: print(str(error).rpartition("; ")[2])
        with multiprocessing.Manager() as manager:
            other, queue = torch.zeros(2).share_memory_(), manager.Queue()
            nodelaunch.launch(train, (shared, other[1:].expand(1), copied, queue), 2)
            print(shared.tolist(), other[0].item(), copied.tolist(), queue.get(), queue.get())
    """
    job = box.spawn([sys.executable, box.script(source)])
    assert job.wait() == 0 and "as in Manager().Queue()\n[1, 2, 0] 0.0 [0.0] True True\n" in job.out


def test_first_cause_is_raised_and_not_a_victim(box):
    need_torch()

    def train():
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.barrier()
        if rank() == 1:
            raise KeyError("shard-0042")
        dist.all_reduce(torch.ones(1))

    with pytest.raises(nodelaunch.RankError) as caught:
        nodelaunch.launch(train, nproc_per_node=2, preload=["torch"])
    error = caught.value
    assert (error.rank, error.status, error.__cause__.args) == (1, 1, ("shard-0042",))
    assert 'raise KeyError("shard-0042")' in str(error) and "nodelaunch_call" not in str(error)
    assert error.traceback.endswith("KeyError: 'shard-0042'") and not box.leftovers()


def test_flags_work_and_the_last_attempt_gives_the_results():
    def attempt():
        number = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        return number if number or not rank() else os.kill(os.getpid(), signal.SIGKILL)

    assert nodelaunch.launch(attempt, nproc_per_node=2, max_restarts=1) == {0: 1, 1: 1}
    with pytest.raises(nodelaunch.RankError, match="killed by SIGKILL") as caught:
        nodelaunch.launch(attempt, nproc_per_node=2)
    assert caught.value.status == 137


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: nodelaunch.launch(rank, max_restart=1), "did you mean max_restarts"),
        (lambda: nodelaunch.launch(rank, "abc"), "args is a tuple"),
        (lambda: nodelaunch.launch("train.py"), "fn is a function"),
        (lambda: nodelaunch.launch(rank, nproc_per_node=0), "expected a whole number"),
        (lambda: nodelaunch.launch(rank, nnodes=2, standalone=True), "drop one"),
        (lambda: nodelaunch.launch(id, [threading.Lock()]), "cannot be sent to the ranks"),
        (lambda: nodelaunch.launch(lambda: threading.Lock()), "result cannot be sent back"),
    ],
)
def test_mistake_is_named(call, phrase):
    with pytest.raises(nodelaunch.LaunchError, match=phrase):
        call()


def test_script_needs_no_guard_and_keeps_its_modules_and_classes(box):
    box.write("project/model.py", "WIDTH = 7")
    source = """
        import dataclasses, os, sys, model, nodelaunch
        @dataclasses.dataclass
        class Score:
            value: tuple
        found = nodelaunch.launch(lambda: Score((model.WIDTH, sys.argv[1])), nproc_per_node=2)
        print(found == {0: Score((7, "-x")), 1: Score((7, "-x"))})
    """
    job = box.spawn([sys.executable, box.write("project/main.py", source), "-x"])
    assert (job.wait(), job.out) == (0, "True\n")


def test_ranks_and_their_workers_can_pickle_what_the_script_defines(box):
    source = """
        import multiprocessing, pickle, nodelaunch
        class Net:
            width = 7
        def square(net):
            return net.width ** 2
        def main():
            net = pickle.loads(pickle.dumps(Net()))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return type(net), pool.apply(square, [net])
        print(nodelaunch.launch(main, nproc_per_node=1) == {0: (Net, 49)})
    """
    job = box.spawn([sys.executable, box.write("main.py", source)])
    assert (job.wait(), job.out) == (0, "True\n")


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_caller(box, signum):
    source = """
        import nodelaunch
        def train():
            import probe
            probe.daemon(f"daemon{probe.RANK}"), probe.ready(), probe.idle()
        nodelaunch.launch(train, nproc_per_node=2)
    """
    (box.path / "tmp").mkdir()
    job = box.spawn([sys.executable, box.script(source)], env={"TMPDIR": str(box.path / "tmp")})
    box.ready(2)
    job.signal(signum)
    assert job.wait() == -signum
    assert signum != signal.SIGINT or not box.leftovers()
    until(lambda: not os.listdir(box.path / "tmp"), "the call's folder to go")
    box.await_nothing_left()


class Notebook:
    def __init__(self, client):
        self.client = client

    def finish(self, request):
        """What the cell has printed, and its error."""
        said = []
        while True:
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            content = message["content"]
            if message["parent_header"].get("msg_id") == request:
                said += [content.get(key, "") for key in ("text", "ename", "evalue")]
                if content.get("execution_state") == "idle":
                    return "".join(said)

    def run(self, code):
        return self.finish(self.client.execute(code, stop_on_error=False))


def test_notebook_shows_output_and_errors_and_survives_an_interrupt(box):
    manager = pytest.importorskip("jupyter_client.manager")
    kernel, client = manager.start_new_kernel(PATIENCE, cwd=str(box.path), env=box.env)
    try:
        notebook = Notebook(client)
        notebook.run("import os, nodelaunch\nSCALE = 5")
        notebook.run("def step(n):\n    print('at work')\n    return SCALE // n")
        said = notebook.run("print(nodelaunch.launch(step, (1,), nproc_per_node=2))")
        assert said.count("at work") == 2 and "{0: 5, 1: 5}" in said
        error = notebook.run("nodelaunch.launch(step, (0,), nproc_per_node=1)").split("RankError")[
            1
        ]
        assert "return SCALE // n" in error and "ZeroDivisionError" in error

        notebook.run("def forever():\n    import probe\n    probe.ready(), probe.idle()")
        request = client.execute(
            "nodelaunch.launch(forever, nproc_per_node=2)", stop_on_error=False
        )
        ranks = box.ready(2)
        kernel.interrupt_kernel()
        assert notebook.finish(request).endswith("KeyboardInterrupt") and not any(map(alive, ranks))
        assert "{0: 1}" in notebook.run("print(nodelaunch.launch(step, (5,), nproc_per_node=1))")
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
