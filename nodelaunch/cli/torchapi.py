"""Stands in for torch's launch_agent, in a program that runs under `nodelaunch exec`."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nodelaunch.cli.launcher import error_for, run_launcher
from nodelaunch.errors import RankError
from nodelaunch.spec import values
from nodelaunch.spec.flags import Spec

Server = Callable[[Any, Any, Sequence[Any]], dict[int, Any]]
# What torch fills in where nothing was asked for. The user's defaults for nodelaunch then hold.
_UNASKED = {
    "max_restarts": 0,
    "role": "default",
    "grace": 30,
    "rdzv_id": "none",
    "rdzv_conf": {"timeout": 900},
    "signals_to_handle": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
}
_AS_NAMED = (
    *("local_addr", "signals_to_handle", "virtual_local_rank"),
    *("duplicate_stdout_filters", "duplicate_stderr_filters"),
)


def server_for(entrypoint: object) -> Server:
    """Raises ImportError, before anything has begun, if this interpreter lacks what it takes."""
    if isinstance(entrypoint, str) or getattr(entrypoint, "__name__", "") == "run_script_path":
        return _serve_command
    from nodelaunch.cli.launch import call_on_ranks

    def serve_function(config: Any, fn: Any, args: Sequence[Any]) -> dict[int, Any]:
        with _failing_as_torch_does(getattr(fn, "__name__", "the function")):
            return call_on_ranks(fn, args, _flags_of(config), config.start_method != "fork")

    return serve_function


def _serve_command(config: Any, program: Any, args: Sequence[Any]) -> dict[int, Any]:
    flags, words = _flags_of(config), [str(word) for word in args]
    if program == (os.environ.get("PYTHON_EXEC") or sys.executable) and words[:1] == ["-u"]:
        flags["module"] = words[1:2] == ["-m"]
        words = words[1 + flags["module"] :]
    elif isinstance(program, str):
        flags["no_python"], words = True, [program, *words]
    with (
        tempfile.TemporaryDirectory(prefix="nodelaunch-") as folder,
        _failing_as_torch_does(words[0]),
    ):
        if cause := run_launcher(Spec.from_values(flags, words), folder):
            raise error_for(cause)
    first = flags.get("node_rank", 0) * config.nproc_per_node
    return dict.fromkeys(range(first, first + config.nproc_per_node))


@contextlib.contextmanager
def _failing_as_torch_does(name: str) -> Iterator[None]:
    """The program may catch torch's error. If it does not, the cause is still its last lines."""
    try:
        yield
    except RankError as failure:
        errors: Any = sys.modules["torch.distributed.elastic.multiprocessing.errors"]
        first = errors.ProcessFailure(failure.rank or 0, 0, failure.status, "")
        first.message = failure.traceback or str(failure)
        error = errors.ChildFailedError(name, {failure.rank or 0: first})
        error.args = failure.args
        raise error from None


def _flags_of(config: Any) -> dict[str, Any]:
    numa = getattr(config, "numa_options", None)
    flags = {
        "nproc_per_node": config.nproc_per_node,
        "nnodes": f"{config.min_nodes}:{config.max_nodes}",
        "rdzv_id": config.run_id,
        "role": config.role,
        "max_restarts": config.max_restarts,
        "grace": getattr(config, "shutdown_timeout", None),
        "log_prefix": getattr(config, "log_line_prefix_template", None),
        "numa_binding": numa and numa.affinity_mode.value,
        **{name: getattr(config, name, None) for name in _AS_NAMED},
        **_rendezvous_of(config),
        **_logs_of(config),
    }
    asked = {name: value for name, value in flags.items() if value or name == "node_rank"}
    return {name: value for name, value in asked.items() if value != _UNASKED.get(name)}


def _rendezvous_of(config: Any) -> dict[str, object]:
    conf = {**config.rdzv_configs}
    if config.rdzv_backend == "static":
        host, port = values.endpoint(config.rdzv_endpoint) or (None, None)
        place = {"node_rank": int(conf.pop("rank", 0)), "master_addr": host, "master_port": port}
        return {**place, "rdzv_conf": conf}
    if config.max_nodes == 1:
        return {}
    names = {"rdzv_backend": config.rdzv_backend, "rdzv_endpoint": config.rdzv_endpoint}
    return {**names, "rdzv_conf": conf}


def _logs_of(config: Any) -> dict[str, object]:
    """Torch keeps them in the config before 2.3, and in a LogsSpecs since."""
    if specs := getattr(config, "logs_specs", None):
        folder, streams = specs._root_log_dir, (specs._redirects, specs._tee)
    else:
        folder, streams = config.log_dir, (config.redirects, config.tee)
    # torch made this folder up, as the user named none.
    if folder and folder.startswith(f"{tempfile.gettempdir()}/torchelastic_"):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
        folder = None
    redirects, tee = (
        [f"{rank}:{int(bits)}" for rank, bits in std.items()] if isinstance(std, dict) else int(std)
        for std in streams
    )
    shown = sorted(getattr(specs, "_local_ranks_filter", None) or ())
    return {"log_dir": folder, "redirects": redirects, "tee": tee, "local_ranks_filter": shown}
