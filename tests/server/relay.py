"""A TCP relay that breaks connections, as networks do."""

import contextlib
import select
import socket
import threading


class Relay:
    """`budget` cuts the link once, after that many more bytes from the worker. `idle` cuts quiet ones."""

    def __init__(self, target, idle=None):
        host, _, port = target.rpartition(":")
        self._target, self._idle = (host, int(port)), idle
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.budget, self.cuts, self._open = None, 0, set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for each in list(self._open):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=self._listener.accept()[:1], daemon=True).start()

    def _carry(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(self._target) as far:
            self._open.add(near)
            while ready := select.select([near, far], [], [], self._idle or 60)[0]:
                if not (data := ready[0].recv(65536)):
                    break
                if ready[0] is near and self.budget is not None:
                    self.budget -= len(data)
                    if self.budget < 0:
                        self.budget = None
                        break
                (far if ready[0] is near else near).sendall(data)
        self._open.discard(near)
        self.cuts += 1
