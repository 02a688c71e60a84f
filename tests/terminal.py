"""An interactive shell on a real pty."""

import os
import select

from harness import until


class Terminal:
    def __init__(self, box, env=None, shell="bash"):
        self.fd, side = os.openpty()
        self.screen = ""
        self._seen = 0
        bare = {"bash": ["--norc", "--noprofile"], "zsh": ["--no-rcs"]}[shell]
        shell = ["setsid", "--ctty", shell, *bare, "-i"]
        env = {"PS1": "ready> ", "TERM": "xterm", "HISTFILE": "/dev/null", **(env or {})}
        box.spawn(shell, env, stdin=side, stdout=side, stderr=side, start_new_session=False)
        os.close(side)
        self.expect("ready> ")

    def type(self, text):
        os.write(self.fd, text.encode())

    def expect(self, text):
        """Wait for `text`, after whatever was expected before."""

        def appeared():
            while select.select([self.fd], [], [], 0)[0]:
                self.screen += os.read(self.fd, 65536).decode(errors="replace")
            return text in self.screen[self._seen :]

        until(appeared, repr(text))
        self._seen = self.screen.index(text, self._seen) + len(text)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.screen)
        os.close(self.fd)
