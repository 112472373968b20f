"""Workloads: functions that make tasks, known by name to logs and to the command line."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ParamSpec

import numpy as np

from ansorlite.errors import Error, expect
from ansorlite.ir import define
from ansorlite.ir.index import Index, Symbol, lone_atom
from ansorlite.tasks.task import Task

Arguments = ParamSpec("Arguments")

WORKLOADS: dict[str, Callable[..., Task]] = {}


def register(function: Callable[Arguments, Task]) -> Callable[Arguments, Task]:
    """Have a function's tasks remember its name and their arguments, which must fit in JSON."""
    name, signature = function.__name__, inspect.signature(function)
    if name in WORKLOADS and WORKLOADS[name].__module__ != function.__module__:
        raise Error(f"{WORKLOADS[name].__module__} already has a workload named {name!r}")
    if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in _parameters(function)):
        raise Error(f"the workload {name} must take each of its arguments by its own name")

    @functools.wraps(function)
    def make_task(*given: Arguments.args, **named: Arguments.kwargs) -> Task:
        task = function(*given, **named)
        expect(f"the result of the workload {name}", task, Task, "a task")
        arguments = signature.bind(*given, **named).arguments
        try:
            call = json.dumps({"name": name, "arguments": arguments}, default=_plain)
        except (TypeError, ValueError) as error:
            raise Error(f"the arguments of {name} cannot be kept in a log: {error}") from error
        return replace(task, name=name if task.name == "custom" else task.name, workload=call)

    WORKLOADS[name] = make_task
    return make_task


def workload(name: str, arguments: Mapping[str, Any]) -> Task:
    """Call a workload with arguments that come from text."""
    function = WORKLOADS[name]
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        takes = ", ".join(parameter.name for parameter in _parameters(function))
        raise Error(f"{name} takes {takes}: {error}") from error
    return function(**{key: _from_json(value) for key, value in arguments.items()})


def _parameters(function: Callable[..., Task]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def _plain(value: Any) -> Any:
    """NumPy's numbers as Python's, and a symbol as its name and range."""
    if isinstance(symbol := lone_atom(value) if isinstance(value, Index) else None, Symbol):
        return {"symbol": [symbol.name, symbol.low, symbol.high]}
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a {type(value).__name__} is not a number, a word, a symbol or a list of them")


def _from_json(value: Any) -> Any:
    if isinstance(value, dict) and list(value) == ["symbol"]:
        return define.symbol(*value["symbol"])
    return tuple(map(_from_json, value)) if isinstance(value, list) else value
