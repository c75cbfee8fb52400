"""Keeps frequent signals out of a blocked event loop's wakeup socket.

Python writes a byte to that socket for every signal, and asyncio finds its own signals there.
A blocked loop does not read it. A few hundred signals would fill it, and a SIGTERM would then be lost.
"""

import os
import signal
from collections.abc import Collection
from contextlib import suppress


class WakeupFilter:
    """Takes the socket's place until it is closed. Use it only on the main thread."""

    def __init__(self, dropped: Collection[int]) -> None:
        self._dropped = dropped
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self._socket = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)

    def forward(self) -> None:
        """Pass the signals that have arrived on to the loop's socket, apart from the dropped ones."""
        with suppress(OSError):  # none has arrived, or the loop has closed its socket
            numbers = bytes(number for number in os.read(self._reader, 2**16) if number not in self._dropped)
            if numbers and self._socket >= 0:
                os.write(self._socket, numbers)

    def close(self) -> None:
        """Restore the loop's socket, and forward what is still pending."""
        if (current := signal.set_wakeup_fd(self._socket)) != self._writer:  # somebody has set another since
            signal.set_wakeup_fd(current)
        self.forward()
        os.close(self._reader)
        os.close(self._writer)
