"""Messages between the processes of one machine.

Gloo would not do: a receive of its cannot be polled, and giving up on one closes the connection.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener


class Sockets:
    """Messages from one process arrive in order, and None follows its last."""

    def __init__(self, receive: Callable[[str, object], None]) -> None:
        self._receive = receive
        self._listener = Listener(backlog=128)
        self._outgoing: dict[str, Connection] = {}
        self.address = str(self._listener.address)
        threading.Thread(target=self._accept, daemon=True).start()

    def send(self, address: str, message: object) -> None:
        """For one thread only. A message to a process that has exited is dropped."""
        if address == self.address:
            self._receive(address, message)
            return
        with suppress(OSError):
            self.connect(address)
            self._outgoing[address].send(message)

    def connect(self, address: str) -> None:
        """From now on the process at `address` is told when this one exits."""
        if address not in self._outgoing:
            self._outgoing[address] = Client(address)
            self._outgoing[address].send(self.address)

    def _accept(self) -> None:
        while True:
            threading.Thread(target=self._read, args=[self._listener.accept()], daemon=True).start()

    def _read(self, connection: Connection) -> None:
        sender = connection.recv()
        with connection, suppress(EOFError, OSError):
            while True:
                self._receive(sender, connection.recv())
        self._receive(sender, None)
