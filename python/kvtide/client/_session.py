"""What a client and its caches share."""

import threading
import weakref

from kvtide.client._connection import Connection
from kvtide.client._steps import Steps


def _close(steps: Steps, connection: Connection) -> None:
    if not connection.inherited:
        steps.close()
        connection.close()


class Session:
    """It ends at `close()`, when nothing refers to it any more, or when the program ends."""

    def __init__(self, connection: Connection, steps: Steps) -> None:
        self.connection = connection
        self.steps = steps
        self.steps_lock = threading.Lock()
        self.close = weakref.finalize(self, _close, steps, connection)
