"""An auto-scheduler that turns ONNX networks into tuned Triton kernels.

Names are imported when first used, so `load` brings in neither Ray, XGBoost nor onnx.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ansorlite.errors import Error, Interrupted

if TYPE_CHECKING:
    from ansorlite import tasks
    from ansorlite.api import compile, extract_tasks, space_of
    from ansorlite.inference_session import InferenceSession
    from ansorlite.ir import define
    from ansorlite.logged import logged_tasks, logged_trials
    from ansorlite.model.kernel import Kernel
    from ansorlite.model.loading import load
    from ansorlite.model.model import Model
    from ansorlite.model.session import Session
    from ansorlite.search.api import auto_schedule, tune_network
    from ansorlite.sketches import extension as rules
    from ansorlite.tasks.task import Task

__all__ = [
    "Error",
    "InferenceSession",
    "Interrupted",
    "Kernel",
    "Model",
    "Session",
    "Task",
    "auto_schedule",
    "compile",
    "define",
    "extract_tasks",
    "load",
    "logged_tasks",
    "logged_trials",
    "rules",
    "space_of",
    "tasks",
    "tune_network",
]

_MODULES = {"define": "ir.define", "rules": "sketches.extension", "tasks": "tasks"}
_HOMES = {
    "InferenceSession": "inference_session",
    "Kernel": "model.kernel",
    "Model": "model.model",
    "Session": "model.session",
    "Task": "tasks.task",
    "auto_schedule": "search.api",
    "compile": "api",
    "extract_tasks": "api",
    "load": "model.loading",
    "logged_tasks": "logged",
    "logged_trials": "logged",
    "space_of": "api",
    "tune_network": "search.api",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
