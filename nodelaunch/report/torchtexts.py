"""What torch, gloo and NCCL print when the trouble is another rank's."""

from __future__ import annotations

import re

_LOST_PEER = "|".join(
    (
        # gloo
        r"(gloo|NCCL|nccl|c10d|TCPStore).*Connection (closed|reset) by|connectFullMesh failed",
        r"gloo/transport/\S+\] (Read error|writev|Timed out|Socket closed|connect )",
        r"failed to pass monitoredBarrier",
        # The store. Torch 1.x raises a bare RuntimeError, and misspells one text.
        r"Connection was likely closed|DistNetworkError(?!.*failed to listen)|DistStoreError",
        r"retr(ie|ei)ving ncclUniqueId|Timed out initializing process group|wait timeout after",
        r"RuntimeError: (Socket Timeout|Connection reset by peer|Broken pipe)",
        r"RuntimeError: connect\(\) timed out|Timed out after .* waiting for clients",
        r"The client socket has (timed out|failed to connect)",
        # NCCL
        r"ncclRemoteError|remote process exited|NCCL communicator was aborted",
        r"unhandled system error|ncclSystemError|Software caused connection abort",
        r"while polling for opId|Connection closed by remote peer|Got completion from peer",
        r"socket(Start|Poll)Connect.*(Connection refused|timed out|No route to host)",
        # Torch's watchdog over NCCL
        r"(Watchdog c|C)aught collective operation timeout|Some NCCL operations have failed",
        r"WorkNCCL\(.*before timing out|NCCL (timeout|operation timed out) in|Operation timed out!",
        r"Received a (global )?(dump|timeout) signal|Observed flight recorder dump signal",
        r"due to collective timeout or exception|remote error detected from rank",
    )
)
# NCCL wraps these in the words above, but they are this rank's own.
_OWN = (
    r"CUDA (error|failure)|HIP error|ncclUnhandledCudaError|Duplicate GPU detected"
    r"|No space left on device|creating shared memory segment|Too many open files"
    r"|no socket interface found|Cannot allocate memory|Call to ibv_(reg_mr|create|open)"
)
# A line from one of torch's own threads, which come between those of a traceback and after it.
C10D_LOG = (
    r"\[[IWEF]\d* (\S+ )*?(ProcessGroupNCCL|TCPStore|NCCLUtils|FlightRecorder)\w*\.[ch]pp:\d+\]"
)
# Once rank 0's store has gone, every other rank prints all of this each second.
_NOISE = (
    rb'(?m)^.*(Failed to check the "should dump" flag|Failed to check the signal'
    rb"|TCPStore\.cpp:\d+\] \[c10d\] \w+ failed on |Exception raised from (send|recv)Bytes"
    rb"|frame #\d+: ).*\n*"
)


def tells_of_lost_peer(text: str) -> bool:
    return bool(re.search(_LOST_PEER, text)) and not re.search(_OWN, text)


def tells_of_timeout(text: str) -> bool:
    return bool(re.search("(?i)timeout|timed out", text))


def tells_of_wrong_size(text: str) -> bool:
    return bool(re.search(r"op\.preamble\.length <= op\.nbytes", text))


def without_noise(output: bytes) -> bytes:
    """Less the warnings that torch repeats, and its native frames. Quick when there are none."""
    if not any(sign in output for sign in (b"TCPStore", b"frame #", b"Exception raised from")):
        return output
    return re.sub(_NOISE, b"", output)
