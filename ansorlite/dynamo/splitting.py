"""A functional graph as a model that computes, and the views and writes that follow it.

The model gives each new tensor that a result is a view of, with eager's strides. PyTorch then takes
the views and makes the writes, so results share memory exactly as they do in eager.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import _disable_current_modes

from ansorlite.dynamo.aliases import real_view, span
from ansorlite.dynamo.building import TRACING, Build, is_weight
from ansorlite.errors import Unsupported
from ansorlite.frontend.aten import strides
from ansorlite.frontend.aten.rules import is_empty
from ansorlite.runtime.tensors import from_numpy

_Run = Callable[[Sequence[Tensor]], list[Tensor]]


class SplitGraph:
    """Called as AOTAutograd calls a compiled graph. The model is built at the first call."""

    _boxed_call = True

    def __init__(self, graph: fx.GraphModule, build: Build) -> None:
        self._graph, self._build = graph, build
        nodes = list(graph.graph.nodes)
        self._inputs = graph.graph.find_nodes(op="placeholder")
        writes = [node for node in nodes if _is_write(node)]
        targets = {node.args[0] for node in writes}
        #: For each input, whether it is written.
        self.writes = [node in targets for node in self._inputs]
        by_address = [node for node in nodes if node.target in strides.BY_ADDRESS]
        self.reads_by_address = bool(by_address)
        if any(map(_names_an_offset, by_address)) and any(map(_starts_late, targets)):
            # Functionalization moves a written tensor to the start of a new storage.
            raise Unsupported("as_strided is given an offset in a graph that writes to a slice")
        after, needed = {nodes[-1], *writes}, set[fx.Node]()
        for node in reversed(nodes):
            if node in after or (node in needed and _is_free(node)):
                after.add(node)
                needed.update(node.all_input_nodes)
        self._bases = [x for x in nodes if x in needed - after and x.op != "placeholder"]
        if not all(isinstance(node.meta.get("val"), Tensor) for node in self._bases):
            raise Unsupported("the graph gives a Python number that depends on a tensor's values")
        given = [*self._inputs, *self._bases]
        self._finish = _subgraph(graph, given, [x for x in nodes if x in after]).forward
        self._compute: _Run | None = None

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        if self._compute is None:
            with TRACING, _disable_current_modes():  # AOTAutograd watches a first call by one.
                self._compute = self._compute or self._compile(inputs)
        return self._finish(*inputs, *self._compute(inputs))

    def _compile(self, examples: Sequence[Tensor]) -> _Run:
        forms = [_Form.of(node.meta["val"]) for node in self._bases]
        computed = [node for node in self._bases if not is_empty(node.meta["val"])]
        if not computed:
            return lambda _: [form.allocate() for form in forms]
        nodes = (x for x in self._graph.graph.nodes if x.op not in ("placeholder", "output"))
        graph = _subgraph(
            self._graph, self._inputs, [x for x in nodes if not _is_write(x)], computed
        )
        strides.remove_dependence_on_strides(graph)
        graph.graph.eliminate_dead_code()
        graph.recompile()
        used = [n for n, x in enumerate(graph.graph.find_nodes(op="placeholder")) if x.users]
        may_freeze = (n for n in used if self._build.freezes and not self.writes[n])
        frozen = {n for n in may_freeze if is_weight(examples[n])}
        given = {n: _Form.of(examples[n]) for n in used}
        live = {n: form for n, form in given.items() if n not in frozen}
        weights = {n: _sample(given[n].packer(examples[n])) for n in frozen}
        module = _Module(graph, given, weights, [_Form.of(x.meta["val"]) for x in computed])
        devices = [form.device for form in (*given.values(), *forms)]
        samples = [_sample(form.packer(examples[n])) for n, form in live.items()]
        model = self._build(module, samples, devices)
        packers = [(name, n, live[n].packer) for name, n in zip(model.inputs, live, strict=True)]

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            outputs = model.run({name: pack(inputs[n]) for name, n, pack in packers}).values()
            results = iter(outputs if live else map(from_numpy, outputs))
            return [x.allocate() if x.is_empty else x.restore(next(results)) for x in forms]

        return run


def _sample(x: Tensor) -> Tensor:
    """Compiling hands its samples to NumPy, after which their memory could never be resized."""
    return x.clone() if x.is_cpu else x


def _is_write(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _names_an_offset(node: Any) -> bool:
    return len(node.args) == len(node.target._schema.arguments) and node.args[-1] is not None


def _starts_late(node: Any) -> bool:
    return bool(node.meta["val"].storage_offset())


def _is_free(node: fx.Node) -> bool:
    """Whether PyTorch gives its result without reading any element."""
    return node.op == "get_attr" or strides.viewed(node) is not None


def _subgraph(
    module: fx.GraphModule,
    inputs: Sequence[fx.Node],
    nodes: Sequence[fx.Node],
    outputs: Sequence[fx.Node] | None = None,
) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta["val"] = node.meta["val"]
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    if outputs is not None:
        graph.output([copies[node] for node in outputs])
    return fx.GraphModule(module, graph)


@dataclass(frozen=True)
class _Form:
    """How a tensor lies in memory. Models hold it *packed*: real, in its memory's order."""

    #: None where values decide the sizes.
    layout: strides.Layout | None
    length: int
    #: Its dimensions by falling stride; empty if it is contiguous.
    order: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_conjugate: bool
    is_empty: bool

    @classmethod
    def of(cls, x: Tensor) -> _Form:
        rest = x.dtype, x.device, x.is_conj(), is_empty(x)
        if not all(isinstance(size, int) for size in x.shape):
            return cls(None, 0, (), *rest)
        dims = range(0 if x.is_contiguous() else x.dim())
        order = tuple(sorted(dims, key=lambda dim: -x.stride()[dim]))
        return cls((x.shape, x.stride(), int(x.storage_offset())), span(x), order, *rest)

    @property
    def packer(self) -> Callable[[Tensor], Tensor]:
        """`pack`, at the least cost: it is called for every weight at every call."""
        is_packed = not self.order and not self.dtype.is_complex
        return Tensor.detach if is_packed else lambda x: self.pack(x.detach())

    def pack(self, x: Tensor) -> Tensor:
        return real_view(x.permute(self.order) if self.order else x)

    def unpack(self, packed: Tensor) -> Tensor:
        x = torch.view_as_complex(packed.contiguous()) if self.dtype.is_complex else packed
        if self.order:
            x = x.permute([self.order.index(dim) for dim in range(x.dim())])
        return x.conj() if self.is_conjugate else x

    def allocate(self) -> Tensor:
        assert self.layout is not None
        memory = torch.empty(self.layout[2] + self.length, dtype=self.dtype, device=self.device)
        return memory.as_strided(*self.layout).detach()

    def restore(self, packed: Tensor) -> Tensor:
        """A model's result as eager would have made it."""
        x = packed if packed.device == self.device else packed.to(self.device)
        x = torch.view_as_complex(x) if self.dtype.is_complex else x
        if self.layout is not None and (x.shape, x.stride(), 0) != self.layout:
            if self.layout[2] or self.length != x.numel():
                return self.allocate().copy_(self.unpack(real_view(x)))
            x = x.as_strided(*self.layout)
        return x.conj() if self.is_conjugate else x


class _Module(nn.Module):
    """A graph that takes and gives packed tensors, and holds its frozen inputs."""

    def __init__(
        self,
        graph: fx.GraphModule,
        inputs: Mapping[int, _Form],
        weights: Mapping[int, Tensor],
        outputs: Sequence[_Form],
    ) -> None:
        super().__init__()
        self.graph, self._inputs, self._outputs = graph, inputs, outputs
        self._count = len(graph.graph.find_nodes(op="placeholder"))
        for position, weight in weights.items():
            self.register_buffer(f"weight_{position}", weight)
        self.eval()

    def forward(self, *live: Tensor) -> list[Tensor]:
        arguments: list[Tensor | None] = [None] * self._count
        remaining = iter(live)
        for position, form in self._inputs.items():
            weight = getattr(self, f"weight_{position}", None)
            arguments[position] = form.unpack(next(remaining) if weight is None else weight)
        results = zip(self._outputs, self.graph(*arguments), strict=True)
        return [form.pack(y if form.is_conjugate else y.resolve_conj()) for form, y in results]
