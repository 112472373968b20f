"""A graph of Dynamo's at one call's sizes, through PyTorch's functionalization (AOTAutograd)."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._functorch.aot_autograd import aot_module_simplified
from torch._subclasses import FakeTensorMode
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ansorlite.dynamo.aliases import Overlap, span
from ansorlite.dynamo.building import TRACING, Build
from ansorlite.dynamo.splitting import SplitGraph
from ansorlite.errors import Error, Unsupported, first_line
from ansorlite.frontend.aten import trusted
from ansorlite.frontend.aten.rules import aten

#: AOTAutograd would turn these into the calls of one device's libraries, and of reshapes between
#: them. Whole, they give the tasks that the module itself gives. `einsum` can return a view.
_KEPT_WHOLE = [
    op
    for op in trusted.CONDITIONS
    if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    and op not in (aten.einsum.default, aten.instance_norm.default)
]


class Trace:
    """AOTAutograd makes a graph without writes but at its end, and restores aliases of inputs."""

    def __init__(
        self,
        graph: fx.GraphModule,
        arguments: Sequence[Any],
        numbers: Collection[int],
        shared: Sequence[Overlap],
        build: Build,
    ) -> None:
        in_groups = {view.position for overlap in shared for view in overlap.views}
        self._shared = shared
        self._alone = [n for n in range(len(arguments)) if n not in numbers and n not in in_groups]
        known = {n: _constant(arguments[n]) for n in numbers}
        closed: Any = _Closed(graph, known, self._alone, shared)
        splits: list[SplitGraph] = []

        def compiler(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            splits.append(SplitGraph(gm, build))
            return splits[0]

        inputs = self._inputs(arguments)
        try:
            with _tracing():
                self._function = aot_module_simplified(
                    closed, _fakes(inputs), compiler, keep_inference_input_mutations=True
                )
        except Error:
            raise
        except Exception as error:  # The program's own code runs, and PyTorch raises many kinds.
            line = first_line(error)
            raise Unsupported(f"PyTorch cannot functionalize the graph: {line}") from error
        (split,), self._returned = splits, closed.returned
        writes = zip(reversed(self._alone), reversed(split.writes), strict=False)
        #: The positions of the arguments that it writes, if none were `shared`.
        self.written = {position for position, is_written in writes if is_written}
        #: Whether it depends on where its arguments lie in their storages.
        self.reads_by_address = split.reads_by_address

    def _inputs(self, arguments: Sequence[Any]) -> list[Tensor]:
        alone = [arguments[n] for n in self._alone]
        return [overlap.memory(arguments) for overlap in self._shared] + alone

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        results = list(self._function(*self._inputs(arguments)))
        for number, position in self._returned.items():
            results[number] = arguments[position]
        return results


class _Closed(nn.Module):
    """The graph with its numbers in place. It takes the memory of each overlap, then the rest."""

    def __init__(
        self,
        graph: fx.GraphModule,
        numbers: dict[int, Any],
        alone: Sequence[int],
        shared: Sequence[Overlap],
    ) -> None:
        super().__init__()
        self.inner, self._numbers, self._alone, self._shared = graph, numbers, alone, shared
        #: For each result that is the very tensor which came in, that argument's position.
        self.returned: dict[int, int] = {}

    def forward(self, *inputs: Tensor) -> list[Any]:
        tensors = dict(zip(self._alone, inputs[len(self._shared) :], strict=True))
        for overlap, memory in zip(self._shared, inputs, strict=False):
            tensors |= overlap.views_of(memory)
        arguments = tensors | self._numbers
        results = self.inner(*(arguments[n] for n in sorted(arguments)))
        positions = {id(x): n for n, x in tensors.items()}
        self.returned |= {n: positions[id(y)] for n, y in enumerate(results) if id(y) in positions}
        return [None if n in self.returned else y for n, y in enumerate(results)]


def _constant(number: Any) -> Any:
    if not isinstance(number, Tensor):
        return number
    value = number.item()
    return SimpleNamespace(item=lambda: value)


def _fakes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors without data, in the same layouts. They share no memory and need no gradients."""
    for x in tensors:
        if x.layout != torch.strided or x.is_nested or x.is_quantized or _is_wrapper(x):
            raise Unsupported("an input is not a plain dense tensor")
    layouts = [(x.shape, x.stride(), x.storage_offset()) for x in tensors]
    kinds = [(span(x), x.dtype, x.device, x.is_conj(), x.is_neg()) for x in tensors]
    fakes = []
    with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True):
        for layout, (length, dtype, device, is_conj, is_neg) in zip(layouts, kinds, strict=True):
            x = torch.empty([layout[2] + length], dtype=dtype, device=device).as_strided(*layout)
            x = x.conj() if is_conj else x
            fakes.append((aten._neg_view(x) if is_neg else x).detach())
    return fakes


def _is_wrapper(x: Tensor) -> bool:
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__


@contextmanager
def _tracing() -> Iterator[None]:
    kept = dict.fromkeys(_KEPT_WHOLE, lambda *_, **__: NotImplemented)
    gradients = torch.is_grad_enabled()
    with (
        TRACING,
        _override_composite_implicit_decomp(kept),
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
    ):
        yield
