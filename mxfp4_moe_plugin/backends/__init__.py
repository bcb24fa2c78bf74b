"""The backends, fastest first."""

from mxfp4_moe_plugin.backends.base import Backend
from mxfp4_moe_plugin.backends.hopper.backend import HopperBackend
from mxfp4_moe_plugin.backends.reference import ReferenceBackend

BACKENDS: dict[str, type[Backend]] = {
    backend.name: backend for backend in (HopperBackend, ReferenceBackend)
}
