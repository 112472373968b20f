"""`tune_network` and `auto_schedule`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from ansorlite.compiler.network import open_network
from ansorlite.cost_model.model import OwnModel
from ansorlite.errors import Interrupted, expect
from ansorlite.frontend.files import Source
from ansorlite.frontend.functions import Operators
from ansorlite.inspection.progress import Listener
from ansorlite.inspection.report import Trial
from ansorlite.measure.limits import Limits
from ansorlite.model.kernel import Kernel
from ansorlite.model.model import Model
from ansorlite.plan.log import PathLike
from ansorlite.runtime.foreign import providers_for
from ansorlite.search.custom_policy import PolicyMaker
from ansorlite.search.driver import Outcome, Subject, subject_of, tune
from ansorlite.search.settings import ROUND, Settings
from ansorlite.sketches.space import OwnRule
from ansorlite.tasks.task import Task


def tune_network(
    network: Source,
    *,
    trials: int | None = None,
    seconds: float | None = None,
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
    load_log: PathLike | None = None,
    seed: int = 0,
    task_scheduler: str = "gradient",
    early_stopping: int | None = None,
    trials_per_round: int = ROUND,
    flush_cache: bool = False,
    build_timeout: float = Limits.build_timeout,
    run_timeout: float = Limits.run_timeout,
    compiler_mb: float = Limits.compiler_mb,
    workspace_mb: float = Limits.workspace_mb,
    cost_model: PathLike | OwnModel | None = None,
    rules: Sequence[OwnRule] = (),
    policy: PolicyMaker | None = None,
    device: str | None = None,
    target: str | None = None,
    address: str | None = None,
    progress: Listener | bool | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Model:
    """Tune until `trials` new trials or `seconds` are spent (120 s if neither is given).

    The network is compared with its reference before and after, and `model.report` says what was
    found.
    """
    settings = Settings.among(locals())

    def read() -> list[Subject]:
        options = precision, outputs, keep_fp32, operators, providers_for(fallback, providers)
        return [subject_of(open_network(network, inputs, shapes, *options, state))]

    return cast(Model, _only_result(tune(read, settings)))


def auto_schedule(
    task: Task,
    trials: int | None = 1000,
    *,
    seconds: float | None = None,
    log: PathLike | None = None,
    load_log: PathLike | None = None,
    seed: int = 0,
    early_stopping: int | None = None,
    trials_per_round: int = ROUND,
    flush_cache: bool = False,
    vendor: bool = False,
    build_timeout: float = Limits.build_timeout,
    run_timeout: float = Limits.run_timeout,
    compiler_mb: float = Limits.compiler_mb,
    workspace_mb: float = Limits.workspace_mb,
    cost_model: PathLike | OwnModel | None = None,
    rules: Sequence[OwnRule] = (),
    policy: PolicyMaker | None = None,
    device: str | None = None,
    target: str | None = None,
    address: str | None = None,
    progress: Listener | bool | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Kernel:
    """Search for the task's fastest kernel. `trials` counts new trials, on top of the log's."""
    expect("task", task, Task, "a task from ansorlite.tasks")
    return cast(Kernel, _only_result(tune(lambda: [task], Settings.among(locals()))))


def _only_result(outcome: Outcome) -> Kernel | Model:
    if outcome.signal is not None:
        raise Interrupted(lambda: outcome.results()[0], outcome.signal)
    return outcome.results()[0]
