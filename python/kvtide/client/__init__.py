"""The client of the sidecar, `kvtide serve`. See docs/sidecar.md."""

from kvtide._extras import require as _require

_require("client", "grpc", "google.protobuf")

from kvtide.client._client import Client, ParkedSnapshot, connect  # noqa: E402
from kvtide.client._protocol import LostError, NotFoundError  # noqa: E402
from kvtide.client._remote import RemoteCache  # noqa: E402

__all__ = ["Client", "LostError", "NotFoundError", "ParkedSnapshot", "RemoteCache", "connect"]
