"""What a pod of an indexed Job can tell of its siblings."""

from __future__ import annotations

from collections.abc import Mapping

from nodelaunch.host.files import read_text


def name_first_pod(root: str, environ: Mapping[str, str], host: str) -> str:
    """Pods are called JOB-INDEX. With a subdomain they have names in DNS, and the kubelet writes
    a pod's own into its /etc/hosts. Empty without one.
    """
    own, index = host.partition(".")[0], environ.get("JOB_COMPLETION_INDEX")
    if not (index and own.endswith(f"-{index}")):
        return ""
    names = (name for name in read_text(f"{root}/etc/hosts").split() if name.startswith(f"{own}."))
    return next((f"{own.removesuffix(index)}0{name.removeprefix(own)}" for name in names), "")
