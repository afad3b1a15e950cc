"""The Jupyter kernel in which the runner executes notebooks."""

import os
import platform
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import zmq
from ipykernel.kernelspec import get_kernel_dict
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

# ipykernel's own watch on its parent leaves its children running, and can miss a parent that dies
# while it starts. This process waits for a pipe to close, which it does however we end.
_GUARD = """
import contextlib, os, signal, sys
sys.stdin.read()
with contextlib.suppress(OSError):
    os.killpg(int(sys.argv[1]), signal.SIGKILL)
"""


def allocator_settings() -> dict[str, str]:
    """Have glibc keep freed tensors' memory, which spares training a page fault per 4 KiB."""
    library, version = platform.libc_ver()
    if library != "glibc":
        return {}
    # Older versions ignore a threshold above 32 MiB.
    is_recent = tuple(map(int, version.split(".")[:2])) >= (2, 35)
    return {
        "MALLOC_MMAP_THRESHOLD_": str(2**30 if is_recent else 2**25),
        "MALLOC_TRIM_THRESHOLD_": str(2**31),
    }


def kernel_manager_class(
    variables: Mapping[str, str], on_start: Callable[[int], None] = lambda pid: None
) -> type[AsyncKernelManager]:
    """Return a manager that starts this very interpreter, whatever kernelspecs are installed."""
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    if Path.cwd() not in (Path(entry).resolve() for entry in sys.path):
        # Or a checkout in the working directory would hide the installed, compiled dyadlib.
        command.append("--InteractiveShellApp.ignore_cwd=True")
    environment = {**allocator_settings(), **os.environ, **variables}

    class ThisInterpreter(AsyncKernelManager):
        _guard: subprocess.Popen[bytes] | None = None

        @property
        def kernel_spec(self) -> KernelSpec:
            return KernelSpec(**{**get_kernel_dict(), "argv": command})

        async def start_kernel(self, **kwargs: Any) -> None:  # type: ignore[override]
            if zmq.has("curve"):
                self.transport_encryption = "auto"  # or ipykernel warns at every start
            await super().start_kernel(**{**kwargs, "env": environment})
            pid = self.provisioner.pid  # type: ignore[union-attr]
            if os.name == "posix":  # where the kernel leads a process group of its own
                guard = [sys.executable, "-I", "-S", "-c", _GUARD, str(pid)]
                self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True)
            on_start(pid)

        async def cleanup_resources(self, restart: bool = False) -> None:  # type: ignore[override]
            if self._guard:
                self._guard.communicate()
                self._guard = None
            await super().cleanup_resources(restart)

    return ThisInterpreter
