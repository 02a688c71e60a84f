"""Bad input gets one clear message before any rank starts."""

import base64
import socket

import pytest

from harness import assert_refused, world_info


def encoded(text):
    return "--world_info=" + base64.urlsafe_b64encode(text.encode()).decode()


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--world_info=@@@@"], "is not base64"),
        ([encoded("{boxa: 1}")], "not JSON"),
        ([encoded("[" * 50_000)], "not JSON"),
        ([encoded("{}")], "names no host"),
        ([encoded("[[0]]")], "not a JSON object"),
        ([encoded('{"a": 2}')], "a list of one or more"),
        ([encoded('{"a": []}')], "a list of one or more"),
        ([encoded('{"a": [true]}')], "device id"),
        ([encoded('{"a": [-1]}')], "device id"),
        ([encoded('{"a": [0], "a": [1]}')], "named twice"),
        ([f"--world_info={world_info({'a': [0] * 4097})}"], "the limit is 4,096"),
        ([encoded('{"a": [0], "b": [0]}'), "--node_rank=2"], "expected 0 to 1"),
        (["--node_rank=-1"], "from 0 to 65,535"),
        (["--nproc_per_node=4097"], "4,096"),
        (["--nproc_per_node=0"], "from 1 to"),
        (["--master_port=70000"], "65,535"),
        (["--grace=nan"], "number of seconds"),
        (["--bind_cores_to_rank", "--bind_core_list=3-1"], "rising ranges"),
        (["--bind_cores_to_rank", "--bind_core_list=0,0"], "0 is repeated"),
        (["--bind_cores_to_rank", "--bind_core_list=0-99999999999"], "such as 0-3,8"),
        (["--bind_cores_to_rank", "--bind_core_list=60000"], "may use only"),
        (["--module", "--no_python"], "exclude each other"),
        (["--enable_each_rank_log=probe.py"], "it is a file"),
        (["--enable_each_rank_log=/proc/logs"], "cannot write"),
        (["--nproc_per_nod3=2"], "did you mean --nproc_per_node?"),
        (["--master_addr", "--grace=1"], "needs a value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_flag(box, flags, phrase):
    assert_refused(box, box.start(*flags, box.script("ready()")), phrase)


def test_missing_script(box):
    assert_refused(box, box.start("trian.py"), '"trian.py" does not exist')
    assert_refused(box, box.start("--nproc_per_node=2"), "no script given")


def test_missing_or_unexecutable_program(box):
    assert_refused(box, box.start("--no_python", "no-such-program"), "on PATH", status=127)
    assert_refused(box, box.start("--no_python", "./probe.py"), "chmod +x", status=126)


def test_busy_port_is_refused_on_node_0_only(box):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        flags = [f"--world_info={world_info({'a': [0], 'b': [0]})}", f"--master_port={port}"]
        job = box.start(*flags, box.script("ready()"))
        assert_refused(box, job, f"port {port} is in use", status=125)
        assert box.run(*flags, "--node_rank=1", "train.py").status == 0


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["--hostfile", "hosts", "train.py"], "nodelaunch run --hostfile"),
        (["--partition=gpu", "train.py"], "nodelaunch submit --partition"),
        (["stauts"], "did you mean nodelaunch status?"),
        (["help"], "did you mean nodelaunch --help?"),
        (["--nproc=2", "run", "train.py"], "must be the first word"),
        (["job.toml"], "nodelaunch submit"),
        (["submit", "--mount=/data", "train.py"], "need --container"),
    ],
)
def test_forgotten_or_mistyped_command_is_named(box, words, phrase):
    assert_refused(box, box.run(*words), phrase)
