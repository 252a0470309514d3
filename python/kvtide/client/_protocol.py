"""The messages and calls of sidecar.proto, and the exceptions that its codes become."""

import types
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from kvtide import _core

MAX_MESSAGE_BYTES = 256 << 20


class NotFoundError(LookupError):
    """The server has no such sequence or snapshot."""


class LostError(ConnectionError):
    """The session's lease ran out, or the server has restarted. Connect again."""


_ERRORS: dict[str, type[Exception]] = {
    "INVALID_ARGUMENT": ValueError,
    "OUT_OF_RANGE": ValueError,
    "FAILED_PRECONDITION": ValueError,
    "UNIMPLEMENTED": ValueError,
    "RESOURCE_EXHAUSTED": _core.BudgetError,
    "DATA_LOSS": _core.SnapshotError,
    "NOT_FOUND": NotFoundError,
    "ABORTED": LostError,
    "UNAUTHENTICATED": PermissionError,
}
_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}


def error_for(code: int, message: str) -> Exception:
    return _ERRORS.get(_CODE_NAMES[code], ConnectionError)(message)


def translated(error: Any, address: str) -> Exception:
    """The exception for a grpc.RpcError."""
    known = error.code().name in _ERRORS
    prefix = "" if known else f"the call to {address} failed: "
    return error_for(error.code().value[0], prefix + error.details())


def _load_file() -> Any:
    pool = descriptor_pool.DescriptorPool()
    described = Path(_core.__file__).with_name("api.desc")
    if not described.exists():
        raise ImportError(
            "this kvtide was built without its sidecar; install it again, with neither "
            "KVTIDE_REPLAY nor KVTIDE_SERVER off"
        )
    for file in descriptor_pb2.FileDescriptorSet.FromString(described.read_bytes()).file:
        pool.Add(file)
    return pool.FindFileByName("kvtide/v1/sidecar.proto")


_FILE = _load_file()
pb: Any = types.SimpleNamespace(
    **{name: message_factory.GetMessageClass(d) for name, d in _FILE.message_types_by_name.items()}
)


def stubs(channel: grpc.Channel) -> dict[str, Any]:
    """Each call of the service, by name."""
    service = _FILE.services_by_name["Sidecar"]
    kinds = ("unary", "stream")
    return {
        m.name: getattr(channel, f"{kinds[m.client_streaming]}_{kinds[m.server_streaming]}")(
            f"/{service.full_name}/{m.name}",
            request_serializer=message_factory.GetMessageClass(m.input_type).SerializeToString,
            response_deserializer=message_factory.GetMessageClass(m.output_type).FromString,
        )
        for m in service.methods
    }


def layer_message(layer: Any) -> Any:
    names = pb.LayerOptions.DESCRIPTOR.fields_by_name
    return pb.LayerOptions(**{name: getattr(layer, name) for name in names})


def fields(message: Any) -> dict[str, Any]:
    """A flat message as a dictionary, zeros included."""
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
