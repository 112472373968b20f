"""Trying kernels in another process, since one that faults leaves its process without CUDA."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from ansorlite.errors import Error
from ansorlite.runtime.device import Device
from ansorlite.runtime.driver import CudaError
from ansorlite.runtime.machine import open_device

Result = TypeVar("Result")

#: An idle process holds a CUDA context, so it ends after this long.
_IDLE_SECONDS = 30.0


class KernelFault(Error):
    """A kernel faulted, hung, or took its process down."""


def call_isolated(
    device: Device, function: Callable[..., Result], *arguments: Any, seconds: float | None = None
) -> Result:
    """`function(device, *arguments)`, for a function of a module. The interpreter needs no process.

    Calls share the process until one of them faults.
    """
    if device.where.type != "cuda":
        return function(device, *arguments)
    result: Result = _process_for(str(device.where)).call(function, arguments, seconds)
    return result


def warm_up(device: Device) -> None:
    """Start the process now. It takes seconds to import torch, which other work can hide."""
    if device.where.type == "cuda":
        _process_for(str(device.where)).start()


class _Process:
    def __init__(self, device: str) -> None:
        self._device, self._lock = device, threading.RLock()
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._timer: threading.Timer | None = None

    def start(self) -> Connection:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            if self._running is not None and self._running[0].poll() is not None:
                self._stop()
            if self._running is None:
                ours, theirs = Pipe()
                with theirs:
                    child = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, self._device, str(theirs.fileno())],
                        stdin=subprocess.DEVNULL,
                        pass_fds=[theirs.fileno()],
                        env=os.environ
                        | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                        start_new_session=True,  # Ctrl-C is for us to handle.
                    )
                self._running = child, ours
            return self._running[1]

    def call(self, function: Any, arguments: tuple[Any, ...], seconds: float | None) -> Any:
        with self._lock:
            pipe = self.start()
            try:
                pipe.send((function, arguments))
                if not pipe.poll(seconds):
                    raise KernelFault(f"it had not ended after {seconds:g} s")
                is_raised, answer = pipe.recv()
                if isinstance(answer, KernelFault):
                    raise answer
            except (EOFError, ConnectionError):
                self._stop()
                raise KernelFault("the process that ran it died") from None
            except BaseException:
                self._stop()
                raise
            self._timer = threading.Timer(_IDLE_SECONDS, self._stop_if_idle)
            self._timer.daemon = True
            self._timer.start()
        if is_raised:
            raise answer
        return answer

    def _stop_if_idle(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread() and not self._timer.finished.is_set():
                self._stop()

    def _stop(self) -> None:
        if self._running is not None:
            (child, pipe), self._running = self._running, None
            child.kill()
            child.wait()
            pipe.close()


_process_for = cache(_Process)


def serve(device_name: str, pipe: Connection) -> None:
    """Answer calls until the caller has gone."""
    device = open_device(device_name)
    if device.where.type == "cuda":
        torch.cuda.set_device(device.where)
    while True:
        try:
            function, arguments = pipe.recv()
        except (EOFError, ConnectionError):
            return
        try:
            pipe.send((False, function(device, *arguments)))
        except (CudaError, torch.AcceleratorError) as error:
            pipe.send((True, KernelFault(str(error).partition("\n")[0])))
        except Exception as error:
            pipe.send((True, error))


if __name__ == "__main__":
    from ansorlite.measure import isolation  # Its errors must be pickled under their own module.

    isolation.serve(sys.argv[1], Connection(int(sys.argv[2])))
