"""--metrics_file: a job's status in Prometheus's text format."""

from __future__ import annotations

from collections import Counter

from nodelaunch.protocol.operating import Status

_NODE_STATES = ("member", "spare", "dropped", "unfit", "lost", "left")


def render_metrics(status: Status, id: str, name: str, now: float) -> str:
    progressed = None if status.quiet_for is None else round(now - status.quiet_for, 3)
    nodes = Counter(node.state for node in status.nodes)
    metrics: dict[str, tuple[str, dict[str, float | None]]] = {
        "running": ("1 while the ranks run.", {"": int(status.phase == "running")}),
        "attempt": ("The number of the attempt.", {"": status.attempt}),
        "restarts_total": ("Restarts that were counted.", {"": status.restarts}),
        "restarts_left": ("What is left of --max_restarts.", {"": status.restarts_left}),
        "nodes": ("Nodes, by state.", {f',state="{s}"': nodes[s] for s in _NODE_STATES}),
        "step": ("The newest step of a heartbeat or a snapshot.", {"": status.step}),
        "progress_timestamp_seconds": ("When a rank last showed progress.", {"": progressed}),
        "update_timestamp_seconds": ("When this file was written.", {"": round(now, 3)}),
        "exit_status": ("Once the job has ended.", {"": status.exit_status}),
    }
    job, lines = f'job_id="{_escaped(id)}",name="{_escaped(name)}"', []
    for metric, (meaning, samples) in metrics.items():
        if None not in samples.values():
            kind = "counter" if metric.endswith("_total") else "gauge"
            lines += [f"# HELP nodelaunch_{metric} {meaning}", f"# TYPE nodelaunch_{metric} {kind}"]
            lines += [f"nodelaunch_{metric}{{{job}{more}}} {v}" for more, v in samples.items()]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    text = text.encode(errors="replace").decode()
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
