"""The kinds of request body. Each has its bytes as `data`, and the model that it names as `model`."""

from dataclasses import dataclass

from roundhouse.gateway.body.json_body import JsonBody
from roundhouse.gateway.body.multipart import FormBody


@dataclass(frozen=True, slots=True)
class OpaqueBody:
    """A body that is forwarded without being parsed, such as Triton's binary tensors."""

    data: bytes
    model: None = None


Body = JsonBody | FormBody | OpaqueBody
