"""The `cpu` back end."""

from .backend import Backend


class CpuBackend(Backend):
    pass
