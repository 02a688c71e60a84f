"""Hostfiles, filters and env files, as people write them."""

import pytest

from nodelaunch.errors import LaunchError
from nodelaunch.spec.agents import devices_of, select_hosts
from nodelaunch.spec.commandflags import RunSpec
from nodelaunch.spec.envfile import apply_settings, gather_settings, parse_env_file
from nodelaunch.spec.hostfile import parse_host_list, parse_hostfile
from nodelaunch.system.files import read_typed_file

HOSTS = "boxa slots=4\nboxb slots=3\nann@boxc slots=2\n"


def slots(text):
    return {host.target: host.slots for host in parse_hostfile(text, "hosts")}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("192.0.2.30   slots=8\n\n192.0.2.1\tslots = 1 ", {"192.0.2.30": 8, "192.0.2.1": 1}),
        ("# nodes\nDC-A1-14 slots=1    # 主节点\n", {"DC-A1-14": 1}),
        ("gpu54\nr1.fast.example.org\ngpu54\n", {"gpu54": None, "r1.fast.example.org": None}),
        ("192.0.2.9:8\n\n", {"192.0.2.9": 8}),
        ("ann@boxa slots=2\nbob@boxb slots=1", {"ann@boxa": 2, "bob@boxb": 1}),
        ("boxa slots=8 max-slots=8 # note", {"boxa": 8}),
        (
            "n[01-02] slots=2\nfd00::1\n[fd00::2]:4",
            {"n01": 2, "n02": 2, "fd00::1": None, "fd00::2": 4},
        ),
    ],
)
def test_hostfile_forms(text, expected):
    assert list(slots(text).items()) == list(expected.items())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_hostfile_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "f").write_bytes(("# café\n" + HOSTS).replace("\n", newline).encode(encoding))
    assert slots(read_typed_file(tmp_path / "f", "hostfile")) == slots(HOSTS)


def test_utf_16_is_named(tmp_path):
    (tmp_path / "f").write_bytes(HOSTS.encode("utf-16"))
    with pytest.raises(LaunchError, match="UTF-16 does; save it as UTF-8"):
        read_typed_file(tmp_path / "f", "hostfile")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("boxb slot=8", 'hosts:2: expected "NAME slots=N", got "boxb slot=8"'),
        ("boxb slots=0", "expected 1 to 4,096 slots"),
        ("boxb slots=", 'expected "NAME slots=N"'),
        ("boxb 8", 'expected "NAME slots=N"'),
        ("box;b", 'expected "NAME slots=N"'),
        ("boxa slots=1", "boxa is named twice"),
        ("-oProxyCommand=x", "ssh would take it for an option"),
        ("ann@-p slots=1", "ssh would take it for an option"),
        ("n[1-999999999]", "at most 65,536"),
    ],
)
def test_hostfile_mistakes(line, message):
    with pytest.raises(LaunchError) as refusal:
        slots(f"boxa slots=1\n{line}\n")
    assert message in str(refusal.value) and str(refusal.value).startswith("hosts:2: ")


def picked(hosts=HOSTS, visible=(), **flags):
    spec = RunSpec().replace(**flags)
    chosen = select_hosts(spec, parse_hostfile(hosts, "hosts"))
    return " ".join(f"{h.name}:{','.join(devices_of(spec, h, visible))}" for h in chosen)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"include": "boxb:0,2@boxa"}, "boxa:0,1,2,3 boxb:0,2"),
        ({"include": "boxc,boxb"}, "boxb:0,1,2 boxc:0,1"),
        ({"include": "ann@boxc"}, "boxc:0,1"),
        ({"exclude": "boxa@boxb:1@boxc:0,1"}, "boxb:0,2"),
        ({"exclude": "boxa,boxc"}, "boxb:0,1,2"),
        ({"num_nodes": 2, "num_gpus": 2}, "boxa:0,1 boxb:0,1"),
        ({"num_nodes": -1, "num_gpus": 1}, "boxa:0 boxb:0 boxc:0"),
    ],
)
def test_filters(flags, expected):
    assert picked(**flags) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"include": "boxd"}, "boxd is not one of the hosts"),
        ({"include": "boxb:3"}, "device 3 of boxb, which has 0,1,2"),
        ({"include": "boxb:"}, "expected a,b or a@b:0,2"),
        ({"exclude": "boxa,boxb,boxc"}, "leave no host"),
        ({"num_nodes": 4}, "needs 4 hosts, but has only 3"),
        ({"num_gpus": 3}, "boxc has 2 slots"),
    ],
)
def test_filter_mistakes(flags, message):
    with pytest.raises(LaunchError, match=message):
        picked(**flags)


def test_devices_come_from_the_visible_list():
    assert picked("localhost", ["4", "5"], include="localhost:4,5") == "localhost:4,5"
    assert picked("localhost", ["2", "4", "5", "7"], num_gpus=3) == "localhost:2,4,5"
    assert picked("a\na\nb") == "a:0,1 b:0"
    assert [host.name for host in parse_host_list("a,n[1,3]:2")] == ["a", "n1", "n3"]


ENV_FILE = """\
# a comment
export NCCL_DEBUG=info
MODEL_HOME=~/.models
TOOLS=/opt/env/bin
PATH="${TOOLS}:$PATH"
LITERAL='$PATH `id`'
NCCL_ALGO=^Tree,Ring
REPORT=/out/run-%n  # note
http_proxy=
IFNAME="eth0" # or "ib0"
TWO="first
second"
NODES=1(x2) (null) $(id)
BASH_FUNC_module%%=() {  eval x
}
LOCAL_WORLD_SIZE=4
MASTER_ADDR=old
SLURM_NODEID=3
CUDA_VISIBLE_DEVICES=7
HOME=/elsewhere
_=/usr/bin/sh
NCCL_DEBUG=warn"""


def test_env_file_forms():
    target = {"HOME": "/home/ann", "PATH": "/bin"}
    assert apply_settings(target, parse_env_file(ENV_FILE, "f")) == {
        "HOME": "/home/ann",
        "NCCL_DEBUG": "warn",
        "MODEL_HOME": "/home/ann/.models",
        "TOOLS": "/opt/env/bin",
        "PATH": "/opt/env/bin:/bin",
        "LITERAL": "$PATH `id`",
        "NCCL_ALGO": "^Tree,Ring",
        "REPORT": "/out/run-%n",
        "http_proxy": "",
        "IFNAME": "eth0",
        "TWO": "first\nsecond",
        "NODES": "1(x2) (null) $(id)",
    }


@pytest.mark.parametrize("text", ["A=1\nsecret rest of A", 'A=1\nB="secret\n'])
def test_env_file_mistake_names_the_line_but_not_its_text(text):
    with pytest.raises(LaunchError, match=r"^f:2: ") as refusal:
        parse_env_file(text, "f")
    assert "secret" not in str(refusal.value)


def test_order_of_sources_and_exclusions():
    spec = RunSpec({"env": ["MINE", "NCCL_A=flag"], "exclude_env": ["NCCL_SOCKET*"]})
    here = dict.fromkeys(["NCCL_A", "NCCL_B", "NCCL_SOCKET_IFNAME", "MINE", "SSH_TTY"], "live")
    settings, warnings = gather_settings(spec, here, parse_env_file("NCCL_A=f\nNCCL_B=f", "f"))
    assert apply_settings({}, settings) == {"NCCL_A": "flag", "NCCL_B": "f", "MINE": "live"}
    assert warnings == ["the env file overrides the current value of NCCL_B"]
