"""`torch.compile(model, backend="ansorlite")`: which trace of a graph serves each call."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from ansorlite.dynamo.aliases import Overlap, overlaps
from ansorlite.dynamo.building import Builder, is_weight
from ansorlite.dynamo.tracing import Trace
from ansorlite.errors import Unsupported

#: For each graph. Dynamo gives all the blocks of one class the same graph.
_TRACES_KEPT = 256
_NO_GRADIENTS = (
    "ansorlite computes no gradients: call the model under torch.no_grad() or "
    "torch.inference_mode()"
)


def backend(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., list[Any]]:
    """All work waits for the first call, where sizes are known and errors keep their type."""
    builder = Builder(dict(options or {}) | ({"mode": mode} if mode else {}))
    return _Graph(graph, examples, builder).run


class _Graph:
    """Dynamo guards types and fixed sizes. What else a trace depends on is in its key."""

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], builder: Builder) -> None:
        self._graph, self._builder = graph, builder
        nodes = graph.graph.find_nodes(op="placeholder")
        traced = [node.meta.get("example_value") for node in nodes]
        self._numbers = [n for n, x in enumerate(examples) if _is_number(nodes[n], x)]
        self._tensors = [n for n in range(len(examples)) if n not in self._numbers]
        self._resizable = [n for n in self._tensors if has_free_symbols(traced[n])]
        self._frozen = [n for n in self._tensors if builder.freezes and is_weight(examples[n])]
        self._in_autograd = {n for n in self._tensors if getattr(traced[n], "grad_fn", None)}
        (output,) = graph.graph.find_nodes(op="output")
        results = (getattr(y, "meta", {}).get("example_value") for y in output.args[0])
        self._needs_gradients = any(getattr(y, "requires_grad", False) for y in results)
        self._traces: OrderedDict[object, tuple[Trace, object]] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, *arguments: Any) -> list[Any]:
        if self._needs_gradients and torch.is_grad_enabled():
            raise Unsupported(_NO_GRADIENTS)
        sizes = (
            tuple([repr(_number(arguments[n])) for n in self._numbers]),
            tuple([(arguments[n].shape, arguments[n].stride()) for n in self._resizable]),
        )
        key = sizes, tuple([id(arguments[n]) for n in self._frozen])
        trace = self._trace(key, sizes, arguments, ())
        if not trace.written and not trace.reads_by_address:
            return trace.run(arguments)
        if torch.is_grad_enabled() and not self._in_autograd.isdisjoint(trace.written):
            raise Unsupported(_NO_GRADIENTS)
        shared = overlaps({n: arguments[n] for n in self._tensors}, trace.written)
        offsets = [arguments[n].storage_offset() for n in self._tensors if trace.reads_by_address]
        if shared or offsets:
            trace = self._trace((key, shared, *offsets), sizes, arguments, shared)
        return trace.run(arguments)

    def _trace(
        self, key: object, sizes: object, arguments: Sequence[Any], shared: Sequence[Overlap]
    ) -> Trace:
        with self._lock:
            if (known := self._traces.get(key)) is not None:
                self._traces.move_to_end(key)
                return known[0]
            trace = Trace(self._graph, arguments, self._numbers, shared, self._builder.at(sizes))
            if len(self._traces) >= _TRACES_KEPT:
                self._traces.popitem(last=False)
            # Once a frozen weight is gone, its `id` may pass to another.
            storages = (arguments[n].untyped_storage() for n in self._frozen)
            watches = [weakref.ref(x, lambda _: self._traces.pop(key, None)) for x in storages]
            self._traces[key] = trace, watches
            return trace


def _is_number(node: fx.Node, example: Any) -> bool:
    """Dynamo boxes a float that may vary in a tensor, and reads it back with `item`."""
    if not isinstance(example, torch.Tensor):
        return True
    is_read = bool(node.users) and all(x.target == "item" for x in node.users)
    return is_read and example.numel() == 1


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value
