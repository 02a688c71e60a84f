"""A small client of the Debug Adapter Protocol. Like an editor, it follows child processes."""

import contextlib
import itertools
import json
import socket
import threading

from harness import until


class Debugger:
    """Sets one breakpoint, notes the value of an expression at each stop, and goes on."""

    def __init__(self, port, path, line, expression):
        self.values = []
        self._port, self._expression = port, expression
        self._breakpoint = {"source": {"path": path}, "breakpoints": [{"line": line}]}
        self._attach({"connect": {"port": port}, "subProcess": True})

    def _connect(self):
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", self._port))

    def _attach(self, settings):
        line = until(self._connect, "the debugger's port")
        threading.Thread(target=self._follow, args=(line, settings), daemon=True).start()

    def _follow(self, line, settings):
        numbers, thread = itertools.count(1), None

        def send(command, **arguments):
            request = {"seq": next(numbers), "type": "request", "command": command}
            body = json.dumps({**request, "arguments": arguments}).encode()
            line.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))

        with line, line.makefile("rb") as incoming, contextlib.suppress(ConnectionError):
            send("initialize", adapterID="test")
            send("attach", **settings)
            while header := incoming.readline():
                incoming.readline()
                message = json.loads(incoming.read(int(header.split(b":")[1])))
                kind, body = message.get("event") or message.get("command"), message.get("body")
                if kind == "initialized":
                    send("setBreakpoints", **self._breakpoint)
                    send("configurationDone")
                elif kind == "debugpyAttach":
                    self._attach(body)
                elif kind == "stopped":
                    send("stackTrace", threadId=(thread := body["threadId"]))
                elif kind == "stackTrace":
                    frame = body["stackFrames"][0]["id"]
                    send("evaluate", expression=self._expression, frameId=frame)
                elif kind == "evaluate":
                    self.values.append(body["result"])
                    send("continue", threadId=thread)
