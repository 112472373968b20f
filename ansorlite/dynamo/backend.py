"""`torch.compile(model, backend="ansorlite")`: each graph becomes a module, and that a model."""

from __future__ import annotations

import os
import tempfile
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import fx, nn

import ansorlite as al
from ansorlite.dynamo.weights import Watch
from ansorlite.errors import Error, Unsupported

_COMPILING = "log", "precision", "device", "target", "vendor"
_TUNING = "trials", "seconds", "seed", "early_stopping", "cost_model", "address", "progress"
#: For each graph. Dynamo gives all the blocks of one class the same graph.
_MODELS_KEPT = 256
_CHANGED = "weights have changed, so ansorlite compiles again"
#: Starts a run. What it returns gives the results, and makes the graph's changes to its inputs.
_Call = Callable[[Sequence[Any]], Callable[[], list[Any]]]


def backend(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., list[Any]]:
    """All work waits for the first call, where sizes are known and errors keep their type."""
    return _Graph(graph, examples, dict(options or {}) | ({"mode": mode} if mode else {})).run


@dataclass
class _Built:
    """The graph for one set of sizes and one module's weights."""

    watch: Watch = field(default_factory=Watch)
    digest: bytes | None = None
    call: _Call | None = None


class _Graph:
    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any]
    ) -> None:
        self._graph, self._options = graph, options
        #: By the positions of the arguments.
        self._roles = list(map(_role, graph.graph.find_nodes(op="placeholder"), examples))
        self._weights, self._inputs, self._numbers = (
            _picker([n for n, role in enumerate(self._roles) if role in roles])
            for roles in (["weight"], ["input"], ["number", "boxed"])
        )
        (output,) = graph.graph.find_nodes(op="output")
        self._traced = [getattr(y, "meta", {}).get("example_value") for y in output.args[0]]
        self._needs_gradients = any(getattr(y, "requires_grad", False) for y in self._traced)
        self._built: OrderedDict[object, _Built] = OrderedDict()
        self._tuned: set[object] = set()
        self._lock = threading.Lock()

    def run(self, *arguments: Any) -> list[Any]:
        if self._needs_gradients and torch.is_grad_enabled():
            raise Unsupported(
                "ansorlite computes no gradients: call the model under torch.no_grad() or "
                "torch.inference_mode()"
            )
        weights = self._weights(arguments)
        numbers = tuple(repr(_number(x)) for x in self._numbers(arguments))
        sizes = numbers, tuple(x.shape for x in self._inputs(arguments))
        with self._lock:
            built = self._entry((sizes, tuple(map(id, weights))), weights)
            while True:
                if (digest := built.watch.digest(weights)) != built.digest:
                    if built.call is not None:
                        warnings.warn(_CHANGED, stacklevel=2)
                    built.call, built.digest = self._compiled(arguments, sizes), digest
                assert built.call is not None
                finish = built.call(arguments)
                if built.watch.was_right():
                    return finish()

    def _entry(self, key: object, weights: Sequence[torch.Tensor]) -> _Built:
        if (built := self._built.get(key)) is not None:
            self._built.move_to_end(key)
            return built
        if len(self._built) >= _MODELS_KEPT:
            self._built.popitem(last=False)
        if weights:
            weakref.finalize(weights[0].untyped_storage(), self._built.pop, key, None)
        return self._built.setdefault(key, _Built())

    def _compiled(self, arguments: Sequence[Any], sizes: object) -> _Call:
        module = _Module(self._graph, arguments, self._roles)
        inputs, found = self._inputs, module.found
        model = self._model(module, inputs(arguments), sizes)
        results, changed = found()
        places = [y.device if isinstance(y, torch.Tensor) else None for y in self._traced]

        def call(arguments: Sequence[Any]) -> Callable[[], list[Any]]:
            given = inputs(arguments)
            if changed and _shares_memory(given, changed):
                raise Unsupported("the graph changes an input that shares memory with another")
            outputs = model.run(dict(zip(model.inputs, given, strict=True))).values()
            return partial(finish, given, outputs)

        def finish(given: Sequence[torch.Tensor], outputs: Iterable[Any]) -> list[Any]:
            tensors = (y if given else torch.as_tensor(y) for y in outputs)
            values = [
                next(tensors).to(where) if y is _TENSOR else y
                for y, where in zip(results, places, strict=True)
            ]
            for number, y in zip(changed, tensors, strict=False):
                given[number].copy_(y)
            return [given[y.number] if type(y) is _Input else y for y in values]

        return call

    def _model(self, module: nn.Module, inputs: Sequence[torch.Tensor], sizes: object) -> al.Model:
        """Each set of sizes is tuned once. Other weights take their schedules from the log."""
        if unknown := sorted(set(self._options).difference(_COMPILING, _TUNING)):
            raise Error(f"unknown options {unknown}; ansorlite takes {[*_COMPILING, *_TUNING]}")
        options, network = dict(self._options), cast(Any, module)
        traced = (y for y in [*inputs, *self._traced] if isinstance(y, torch.Tensor))
        options.setdefault("device", next((str(y.device) for y in traced if y.is_cuda), "cpu"))
        options["inputs"] = tuple(inputs)
        has_budget = any(options.get(name) is not None for name in ("trials", "seconds"))
        if has_budget and options.get("log") is None:
            self._folder = tempfile.TemporaryDirectory(prefix="ansorlite-")
            options["log"] = self._options["log"] = os.path.join(self._folder.name, "log.jsonl")
        if has_budget and sizes not in self._tuned:
            model = al.tune_network(network, **options)
            self._tuned.add(sizes)
            return model
        log = options.get("log", "")  # Without a GPU it stays empty, and it may have been removed.
        if has_budget and not (os.path.exists(log) and os.path.getsize(log)):
            options |= {"log": None, "vendor": False}
        return al.compile(network, **{k: v for k, v in options.items() if k not in _TUNING})


def _role(node: fx.Node, example: Any) -> str:
    """Dynamo makes arguments of parameters and buffers, and boxes a float that may vary."""
    if not isinstance(example, torch.Tensor):
        return "number"
    if isinstance(example, nn.Parameter) or getattr(example, "_dynamo_static_input_type", None):
        return "weight"
    is_boxed = node.users and all(x.op == "call_method" and x.target == "item" for x in node.users)
    return "boxed" if is_boxed else "input"


def _picker(numbers: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(numbers) > 1:
        return itemgetter(*numbers)
    return lambda values: [values[number] for number in numbers]


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _shares_memory(tensors: Sequence[torch.Tensor], changed: Sequence[int]) -> bool:
    storages = [id(x.untyped_storage()) for x in tensors]
    return any(storages.count(storages[number]) > 1 for number in changed)


@dataclass(frozen=True)
class _Input:
    """A result that is the very tensor which came in."""

    number: int


_TENSOR = object()


class _Module(nn.Module):
    """A graph with its weights and numbers in place, which takes and gives only tensors.

    Inputs that it changes come last among its outputs. Once it has been exported, `found` gives
    what stands for each of the graph's results, and the numbers of those inputs.
    """

    def __init__(self, graph: fx.GraphModule, arguments: Sequence[Any], roles: list[str]) -> None:
        super().__init__()
        self.graph, self._roles = graph, roles
        nodes = graph.graph.find_nodes(op="placeholder")
        self._names = [node.name for node in nodes]
        self._numbers: dict[str, Any] = {}
        for name, x, role in zip(self._names, arguments, roles, strict=True):
            if role == "weight":
                self.register_buffer(name, x.detach().clone())
            elif role != "input":
                self._numbers[name] = _number(x)
        notes: list[tuple[list[Any], list[int]]] = []
        self._note, self.found = notes.append, notes.pop
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        copies = [x.clone() for x in inputs]
        versions, remaining = [x._version for x in copies], iter(copies)

        def argument(name: str, role: str) -> Any:
            if role == "boxed":
                return SimpleNamespace(item=lambda: self._numbers[name])
            if role == "number":
                return self._numbers[name]
            return next(remaining) if role == "input" else getattr(self, name)

        values = self.graph(*map(argument, self._names, self._roles))
        if any(isinstance(y, torch.SymInt | torch.SymFloat | torch.SymBool) for y in values):
            raise Unsupported("the graph gives a Python number that depends on a tensor's values")
        changed = [n for n, x in enumerate(copies) if x._version != versions[n]]
        same = {id(copies[n]): _Input(n) for n in changed}
        results = [same.get(id(y), _TENSOR) if isinstance(y, torch.Tensor) else y for y in values]
        self._note((results, changed))
        fresh = [y for y, result in zip(values, results, strict=True) if result is _TENSOR]
        # A graph may give only sizes, but a model must compute something.
        return [*fresh, *(copies[n] for n in changed)] or [torch.zeros(1)]
