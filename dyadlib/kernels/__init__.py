"""The backends of the DYAD product, and the choice between them. Internal."""

from dyadlib.kernels.dispatch import BACKENDS, check_backend, linear
from dyadlib.kernels.record import record_backends

__all__ = ["BACKENDS", "check_backend", "linear", "record_backends"]
