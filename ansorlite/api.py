"""Compiling a network, and looking at its tasks, without tuning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ansorlite.compiler.collector import sparing_older_objects
from ansorlite.compiler.headers import header_of
from ansorlite.compiler.importing import import_whole
from ansorlite.compiler.network import open_network
from ansorlite.compiler.partitioning import partition_network
from ansorlite.compiler.pipeline import pipeline_for
from ansorlite.compiler.widening import widen_for_samples
from ansorlite.errors import Error, expect
from ansorlite.frontend.files import Source
from ansorlite.frontend.functions import Operators
from ansorlite.inspection.progress import Listener, telling_steps
from ansorlite.model.model import Model
from ansorlite.plan.log import PathLike
from ansorlite.plan.target import DEFAULT_TARGET, named_target
from ansorlite.runtime.foreign import providers_for
from ansorlite.runtime.shortage import memory_for
from ansorlite.sketches.space import OwnRule, Space
from ansorlite.tasks.task import Task, tasks_of


def extract_tasks(
    network: Source,
    *,
    inputs: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    outputs: Sequence[str] | None = None,
    keep_fp32: Sequence[str] | None = None,
    state: str | Mapping[str, str] | None = None,
    operators: Operators | None = None,
    target: str | None = None,
) -> list[Task]:
    """The distinct fused subgraphs of a network, each weighted by how often it occurs.

    They are the same for every `target`, which is taken so that `compile`'s options can be reused.
    """
    named_target(target or DEFAULT_TARGET)
    with memory_for("import the network"):
        opened = open_network(
            network, inputs, shapes, precision, outputs, keep_fp32, operators, state=state
        )
        fused = import_whole(opened)
        if opened.has_own_samples:
            fused = widen_for_samples(fused, torch.device("cpu"))
    return tasks_of(fused.program)


def space_of(task: Task, *, target: str = DEFAULT_TARGET, rules: Sequence[OwnRule] = ()) -> Space:
    """The schedules among which `auto_schedule` searches."""
    expect("task", task, Task, "a task from ansorlite.tasks")
    return Space(task.definition, named_target(target), rules=rules)


def compile(
    network: Source,
    *,
    inputs: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    outputs: Sequence[str] | None = None,
    keep_fp32: Sequence[str] | None = None,
    state: str | Mapping[str, str] | None = None,
    operators: Operators | None = None,
    fallback: str | None = None,
    providers: Sequence[str] | None = None,
    vendor: bool = False,
    log: PathLike | None = None,
    device: str | None = None,
    target: str | None = None,
    progress: Listener | bool | None = None,
) -> Model:
    """Compile with the best schedules that the log knows, and predicted ones for the rest.

    On a GPU, or with `inputs`, the result is compared with onnxruntime or with the module.
    """
    if vendor and log is None:
        raise Error("cuBLAS and cuDNN are used only where a log shows that they won; give the log")
    pipeline, others = pipeline_for(device, target, log, vendor), providers_for(fallback, providers)
    with (
        memory_for("compile the network"),
        sparing_older_objects(),
        telling_steps(progress) as tell,
    ):
        pipeline = replace(pipeline, tell=tell)
        tell("reading the network", 0, 0)
        opened = open_network(
            network, inputs, shapes, precision, outputs, keep_fp32, operators, others, state
        )
        parts = partition_network(opened)
        executable = parts.join(pipeline) if parts else pipeline.compile(opened)
        return Model(executable, state=opened.state, header=header_of(opened))
