"""A session with a sidecar."""

import dataclasses
import io
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from kvtide import _options
from kvtide._options import Layer
from kvtide._profile import read_profile
from kvtide._reports import Stats
from kvtide.client._connection import Connection, default_address, socket_path
from kvtide.client._protocol import fields, layer_message, pb
from kvtide.client._remote import RemoteCache, resume_cache
from kvtide.client._session import Session
from kvtide.client._steps import Steps

_PIECE_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class ParkedSnapshot:
    name: str
    bytes: int
    expires_in_ms: int
    expendable: bool = False


class Client:
    """A session, whose lease a thread renews. `connect` makes it. Thread-safe.

    Closing it releases its sequences, and parks none. That also happens when it and its caches are
    collected, or the program ends.
    """

    def __init__(self, connection: Connection, steps: Steps) -> None:
        self._connection = connection
        self._session = Session(connection, steps)

    def create(
        self, layers: int | Sequence[Layer], *, budget: str | int, **options: Any
    ) -> RemoteCache:
        """Takes the options of `kvtide.Cache`, less those that are the server's to choose."""
        if given := [name for name in _options.POOL_OPTIONS if options.get(name) is not None]:
            raise TypeError(f"{given[0]} is the server's to choose; see kvtide serve --help")
        profile = options.pop("profile", None)
        native = _options.translate(layers, budget, options)[0]
        values = {n: getattr(native, n) for n in pb.CacheOptions.DESCRIPTOR.fields_by_name}
        values["layers"] = list(map(layer_message, native.layers))
        if profile is not None:
            values["profile"] = dataclasses.asdict(read_profile(profile))
            for layer in values["profile"]["layers"]:
                del layer["number"]
        self._connection.release_abandoned()
        request = pb.CreateRequest(session=self._connection.session, options=values)
        return RemoteCache(self._session, self._connection.call("Create", request))

    def resume(
        self, name: str, *, model_id: str | None = None, layers: Sequence[Layer] = ()
    ) -> RemoteCache:
        """A new sequence from a snapshot, whose `model_id` and `layers` must be any given."""
        return resume_cache(self._session, name, model_id=model_id, layers=layers)

    def snapshots(self) -> list[ParkedSnapshot]:
        listed = self._connection.call("ListSnapshots", pb.Nothing()).snapshots
        return [ParkedSnapshot(**fields(entry)) for entry in listed]

    def delete(self, name: str) -> None:
        self._connection.call("DeleteSnapshot", pb.SnapshotName(name=name))

    def export_snapshot(self, name: str) -> bytes:
        """For `kvtide.Cache.from_bytes`."""
        whole = io.BytesIO()
        with self._connection.translating():
            pieces = self._connection.call("ExportSnapshot", pb.SnapshotName(name=name))
            whole.writelines(piece.data for piece in pieces)
        return whole.getvalue()

    def import_snapshot(self, name: str, snapshot: bytes, *, expendable: bool = False) -> None:
        """Parks what `kvtide.Cache.to_bytes` gave. `expendable` is as in `RemoteCache.park`."""
        first = pb.SnapshotPiece(name=name, expendable=expendable, data=snapshot[:_PIECE_BYTES])
        starts = range(_PIECE_BYTES, len(snapshot), _PIECE_BYTES)
        rest = (pb.SnapshotPiece(data=snapshot[i : i + _PIECE_BYTES]) for i in starts)
        self._connection.call("ImportSnapshot", itertools.chain([first], rest))

    def sequences(self) -> dict[int, Stats]:
        """The tenant's live sequences in all its sessions, by number."""
        listed = self._connection.call("ListSequences", pb.Nothing()).sequences
        return {info.handle.sequence: Stats(**fields(info.stats)) for info in listed}

    def info(self) -> dict[str, Any]:
        """The fields of ServerInfo in sidecar.proto."""
        return fields(self._connection.call("GetServerInfo", pb.Nothing()))

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    ca_file: str | Path | None = None,
    transport: Literal["shared", "inline"] | None = None,
    timeout: float = 60,
    step_timeout: float = 3600,
) -> Client:
    """Opens a session, or raises ConnectionError if nothing answers.

    Args:
        address: "unix:PATH" or "HOST:PORT". By default, that of a plain `kvtide serve`.
        token: A bearer token. By default $KVTIDE_TOKEN.
        ca_file: The certificates to trust; by default $KVTIDE_CA_FILE, or else the usual roots. TCP
            uses TLS if there is such a file, or if the address is beyond loopback.
        transport: How tensors go. By default "shared" on a Unix socket, and "inline" over TCP.
        timeout: Seconds, for each call but a step, and for the server to show a sign of life
            during a step.
        step_timeout: Seconds, for a step.
    """
    for name, seconds in (("timeout", timeout), ("step_timeout", step_timeout)):
        if not seconds > 0:
            raise ValueError(f"{name} is {seconds}, but must be a positive number of seconds")
    address = address or default_address()
    possible = ["inline"] if socket_path(address) is None else ["shared", "inline"]
    if transport not in (None, *possible):
        raise ValueError(f"transport is {transport!r}, but {address} takes {' or '.join(possible)}")
    token = token or os.environ.get("KVTIDE_TOKEN")
    ca_file = ca_file or os.environ.get("KVTIDE_CA_FILE")
    connection = Connection(address, token, ca_file, timeout)
    try:
        shared = (transport or possible[0]) == "shared"
        return Client(connection, Steps(connection, shared, step_timeout))
    except BaseException:
        connection.close()
        raise
