"""Cutting a graph into calls of definitions on stored tensors."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from ansorlite.ir import dtypes
from ansorlite.ir.checks import BoundsCheck
from ansorlite.ir.definition import Definition, Placement, Scatter, canonical, inliner
from ansorlite.ir.expr import Expr, Load, position
from ansorlite.ir.graph import Alternative, Buffer, Cache, Call, Graph, Program
from ansorlite.ir.index import Ix, Symbol, bounds, flatten, highest
from ansorlite.ir.node import Visit, rewriter, walk
from ansorlite.ir.recurrence import step_stages
from ansorlite.ir.size_rules import HIDDEN
from ansorlite.ir.structure import contraction, outermost_reductions
from ansorlite.ir.tensor import Tensor, compute, placeholder, topological
from ansorlite.tasks import storage
from ansorlite.tasks.buckets import ALL_ROWS, in_buckets
from ansorlite.tasks.caches import Held, hold_in_place
from ansorlite.tasks.composing import stack_copies
from ansorlite.tasks.fusion import stored_stages
from ansorlite.tasks.joining import computed_pieces, joins, shared_concatenations
from ansorlite.tasks.labels import label_of
from ansorlite.tasks.layout import dimension_order, order_for_readers
from ansorlite.tasks.layout_choices import optional_layouts
from ansorlite.tasks.magnitudes import cast_weight
from ansorlite.tasks.masks import with_stored_masks
from ansorlite.tasks.norm_folds import Storage, optional_norm_folds
from ansorlite.tasks.norms import fold_norms
from ansorlite.tasks.pieces import with_loaded_starts
from ansorlite.tasks.powers import Powers
from ansorlite.tasks.products import added_bias, left_to_readers
from ansorlite.tasks.prologues import optional_fusions, with_sure_fusions
from ansorlite.tasks.recurrences import earlier_in, state_number, with_output_for_each_state
from ansorlite.tasks.reshaped_pieces import embeddings
from ansorlite.tasks.siblings import SMALL_LOOKUP, merge_siblings
from ansorlite.tasks.summaries import with_summaries


@dataclass(frozen=True)
class _Home:
    """Where a tensor of the graph is stored, and where each of its elements lies there."""

    buffer: Tensor
    locate: Callable[[Sequence[Ix]], Sequence[Ix]] = tuple


@dataclass(frozen=True)
class _Kernel:
    """A stored stage with all that is fused into it, in terms of buffers."""

    root: Tensor
    definition: Definition
    inputs: tuple[Tensor, ...]
    order: tuple[int, ...]
    label: str
    lookups: tuple[str, ...]


def extract_variants(
    graphs: Sequence[Graph],
    precision: str | None,
    keep_fp32: Collection[str],
    unfit: Mapping[str, str],
    state: Mapping[str, str],
) -> list[Program]:
    """Fuse each graph's stages, choose each stored tensor's layout and type, and list the calls.

    The graphs are the branches of one network, and agree on the buffers that hold its state.
    `unfit` has the nodes whose values left fp16's range on samples, each with the cause.
    `state` has the name of the input that each of some outputs becomes.
    """
    options = dtypes.checked_precision(precision), keep_fp32, unfit
    every = [_Extraction(graph, *options, held) for graph, held in hold_in_place(graphs, state)]
    wishes = zip(*(map(each.held_type, each.held) for each in every), strict=True)
    types = [reduce(dtypes.promote, own) for own in wishes]
    return [each.program(types) for each in every]


def extract_with_views(
    graph: Graph, precision: str | None, keep_fp32: Collection[str], unfit: Mapping[str, str]
) -> tuple[Program, dict[Tensor, Tensor]]:
    """The program, and each stored stage as a view of a placeholder named after its buffer."""
    extraction = _Extraction(graph, precision, keep_fp32, unfit)
    program, homes = extraction.program(), extraction.homes
    return program, {
        root: compute(root.shape, lambda *i, h=homes[root]: Load(h.buffer, tuple(h.locate(i))))
        for root in extraction.groups
        if root in homes  # A recurrence has one for each of its states instead.
    }


class _Extraction:
    def __init__(
        self,
        graph: Graph,
        precision: str | None,
        keep_fp32: Collection[str],
        unfit: Mapping[str, str],
        held: Sequence[Held] = (),
    ) -> None:
        self.graph, self.held = graph, held
        self.pieces = {pair.piece: pair for pair in held if pair.piece is not None}
        self.homes: dict[Tensor, _Home] = {}
        self.buffers: dict[str, Buffer] = {}
        self.constants: dict[str, np.ndarray[Any, Any]] = {}
        self.calls: list[Call] = []
        self.contents = {x for pair in held for x in pair.contents}
        self.outputs = set(graph.outputs.values()) - self.contents
        self.powers = powers = Powers(graph)
        self.shared = shared_concatenations(graph)
        self.in_steps = step_stages(graph.tensors)
        stored = stored_stages(graph, powers, self.shared)
        self._store([root for root in stored if root.kept or root not in self.in_steps])
        if pieces := computed_pieces(self.groups, graph) - self.contents:
            self._store([x for x in graph.tensors if x in self.groups or x in pieces])
        needed = {*self.outputs, *self.shared, *(root for root in self.groups if root.kept)}
        if left := left_to_readers(self.groups, needed, self.pieces):
            self._store([root for root in self.groups if root not in left])
        self.precisions = storage.Precisions(
            graph, powers, self.groups, precision, keep_fp32, unfit
        )
        self.types = storage.ResultTypes(graph, powers, self._is_stored, self.precisions)
        self._known_types: dict[Tensor, str] = {}
        self.places, self.joined = joins(self.groups, self._may_share)
        self.embeddings = embeddings(self.groups, self._may_embed)
        self.joined |= {each.whole for each in self.embeddings.values()}
        #: The order of the dimensions of each tensor that is written piece by piece.
        self.orders: dict[Tensor, tuple[int, ...]] = {}

    def _store(self, roots: Sequence[Tensor]) -> None:
        self.stored = {*roots, *self.contents}
        self.groups = {root: self._group(root) for root in roots}

    def held_type(self, pair: Held) -> str:
        narrowest = min((x.dtype for x in pair.contents), key=dtypes.ITEMSIZE.__getitem__)
        written = pair.contents[0] if pair.piece is None else pair.piece
        if written in self.graph.readers and self.powers[written].is_square:
            return narrowest
        return storage.stored_type(narrowest, self.precisions.storage_precision(written))

    def program(self, held_types: Sequence[str] = ()) -> Program:
        for x in self.graph.inputs.values():
            self.homes[x] = _Home(self._buffer("input", x.shape, x.dtype))
        inputs = {name: self.homes[x].buffer.name for name, x in self.graph.inputs.items()}
        caches, outputs = {}, {}
        for number, (pair, dtype) in enumerate(zip(self.held, held_types, strict=True)):
            holder = placeholder(pair.shape, dtype, name=f"state{number}")
            self.buffers[holder.name] = Buffer(pair.shape, dtype)
            self.homes |= dict.fromkeys(pair.contents, _Home(holder))
            y = pair.declared
            outputs[pair.output] = self._buffer("result", y.shape, y.dtype).name
            caches[holder.name] = Cache(inputs[pair.input], outputs[pair.output])
        families: dict[frozenset[Tensor], list[Tensor]] = defaultdict(list)
        for root in self.groups:
            if not self._is_joined(root):
                families[self._activations(root)].append(root)
        for root in self.groups:
            if root in self.in_steps:
                self._call_recurrence(root)
            elif root in self.places:
                self._place(root)
            elif root in self.embeddings:
                self._embed(root)
            elif root in self.pieces:
                holder = self.homes[self.pieces[root].contents[0]].buffer
                self._call_into(holder, self._kernel(root))
            elif root not in self.homes:
                first = self._kernel(root)
                self._call(self._siblings(first, families[self._activations(root)]))
        ends = self.graph.outputs.items()
        outputs = {name: outputs.get(name) or self.homes[y].buffer.name for name, y in ends}
        visible = {*outputs.values(), *caches}
        calls = self._combine_calls(visible, caches)
        is_ranged = any(call.bucket for call in calls)
        alternatives = () if is_ranged else self._alternatives(calls, visible)
        offered = (call for each in alternatives for call in each.calls.values())
        used = {name for call in (*calls, *offered) for name in call.inputs}
        unused = set(self.constants) - used
        return Program(
            inputs,
            outputs,
            {name: buffer for name, buffer in self.buffers.items() if name not in unused},
            {name: value for name, value in self.constants.items() if name in used},
            tuple(calls),
            alternatives,
            self.precisions.wide_nodes(),
            caches,
            self.graph.size_rules,
        )

    def _combine_calls(self, ends: set[str], caches: Collection[str]) -> list[Call]:
        """The fusions between whole calls, and then each call's buckets."""
        awaited: set[Symbol | str] = {symbol for symbol, _ in self.graph.size_rules.counts}
        hidden = (x for name, x in self.graph.inputs.items() if name.startswith(HIDDEN))
        awaited.update(self.homes[x].buffer.name for x in hidden)
        folded = fold_norms(merge_siblings(self.calls, awaited), ends)
        calls = [call for call, _ in folded]
        cut = [(x, rows) for x, rows in folded if rows != ALL_ROWS and x.definition.symbols]
        if not (caches and any(call.definition.symbols for call in calls)):  # A step is short.
            calls = with_stored_masks(calls, caches, partial(self._buffer, "result"))
        kept = ends.union(*(call.inputs + call.outputs for call, _ in cut))
        calls = with_summaries(with_sure_fusions(with_loaded_starts(calls, self._weight), kept))
        rows = {id(call): own for call, own in cut}
        return [x for call in calls for x in in_buckets(call, rows.get(id(call), ALL_ROWS))]

    def _alternatives(self, calls: Sequence[Call], ends: set[str]) -> tuple[Alternative, ...]:
        add_result = partial(self._buffer, "result")
        return (
            *optional_fusions(calls, ends),
            *optional_norm_folds(calls, ends, Storage(self.constants, self._weight, add_result)),
            *optional_layouts(calls, ends, add_result),
        )

    def _type(self, root: Tensor) -> str:
        if root in self.pieces:
            return self.homes[self.pieces[root].contents[0]].buffer.dtype
        if root in self.outputs or (root.kept and not self.powers[root].is_square):
            return root.dtype
        if root not in self._known_types:  # Each piece of a concatenation asks for the whole's.
            self._known_types[root] = self.types.of(root, inliner(self.groups[root])(root.body))
        return self._known_types[root]

    def _may_share(self, piece: Tensor, whole: Tensor) -> bool:
        """An output has the file's layout and type, which would not suit other readers."""
        if any(x in self.pieces or x in self.contents for x in (piece, whole)):
            return False
        if piece in self._lookups:  # They share a launch instead, and one more joins them.
            return False
        if whole in self.outputs:
            return piece not in self.outputs and self._kernels_reading[piece] == 1
        if whole in self.shared and not self.powers[piece].is_square:  # A pool's mean, for one.
            return self.precisions.storage_precision(piece) != "fp32" or self._type(
                whole
            ) == self._type(piece)
        return piece not in self.outputs and self._type(piece) == self._type(whole)

    @cached_property
    def _lookups(self) -> set[Tensor]:
        """The small results that take rows of tables, if there are many."""
        found = {
            root
            for root, group in self.groups.items()
            if bounds(root.size)[0] <= SMALL_LOOKUP
            and all(x.dtype in dtypes.INTEGERS for x in self._activations(root))
            and any(isinstance(node, BoundsCheck) for node in walk(*(x.body for x in group)))
        }
        return found if len(found) > 2 else set()

    def _is_joined(self, root: Tensor) -> bool:
        """Whether it is a piece of a larger tensor, or is made of pieces."""
        every = self.places, self.embeddings, self.joined, self.pieces
        return any(root in each for each in every)

    def _may_embed(self, piece: Tensor, whole: Tensor) -> bool:
        is_taken = any(x in self.places or x in self.joined or x.kept for x in (piece, whole))
        is_taken |= whole in self.outputs and not isinstance(whole.size, int)
        return not is_taken and self._kernels_reading[piece] == 1 and self._may_share(piece, whole)

    @cached_property
    def _kernels_reading(self) -> Counter[Tensor]:
        return Counter(source for root in self.groups for source in self._activations(root))

    def _place(self, root: Tensor) -> None:
        """Compute a piece of a concatenation, unless its own pieces have filled it."""
        place = self.places[root]
        whole = place.whole
        if root not in self.joined:
            kernel = self._kernel(root)
            if whole not in self.homes:
                (stored,) = kernel.definition.stored
                buffer = self._buffer("result", stored.shape, stored.dtype)
                self.homes[whole] = _Home(buffer, lambda at: [at[dim] for dim in kernel.order])
            self._call_into(self.homes[whole].buffer, kernel)
        home = self.homes[whole]
        self.homes[root] = _Home(
            home.buffer,
            lambda at: home.locate([i + place.start * (d == place.dim) for d, i in enumerate(at)]),
        )

    def _embed(self, root: Tensor) -> None:
        """Compute a reshaped piece of a concatenation."""
        embedding, kernel = self.embeddings[root], self._kernel(root)
        whole, (y,) = embedding.whole, kernel.definition.outputs
        if whole not in self.homes:
            order = tuple(range(whole.rank))
            if whole not in self.outputs and root.rank:
                order = embedding.order_with_last(kernel.order[-1])
            buffer = self._buffer("result", [whole.shape[dim] for dim in order], y.dtype)
            self.homes[whole] = _Home(buffer, lambda at: [at[dim] for dim in order])
        outer = self.homes[whole]
        home = self.homes[root] = _Home(outer.buffer, lambda at: outer.locate(embedding.locate(at)))

        def place(*stored: Ix) -> Expr:
            at = [stored[kernel.order.index(dim)] for dim in range(root.rank)]
            return position(flatten(home.locate(at), home.buffer.shape))

        scatters = {0: Scatter(compute(y.shape, place), highest(whole.size))}
        own = kernel.definition
        definition = canonical(own.inputs, own.outputs, own.precision, None, scatters)
        self._call_into(home.buffer, replace(kernel, definition=definition))

    def _call_recurrence(self, root: Tensor) -> None:
        """Its states get a buffer each, in which the stages that pick them out already lie."""
        earlier, buffers = earlier_in(self.groups[root]), []
        for x in earlier:
            precision = None if x.number else self.precisions.storage_precision(root)
            buffers.append(self._buffer("result", x.shape, storage.stored_type(x.dtype, precision)))
            self.homes[x] = _Home(buffers[-1])
        self.homes |= {x: _Home(buffers[state_number(x)]) for x in self.graph.readers[root]}
        kernel = self._kernel(root)
        slots = list(map(kernel.inputs.index, buffers))
        definition = with_output_for_each_state(kernel.definition, kernel.order, slots)
        read = tuple(x.name for x in kernel.inputs if x not in buffers)
        names = label_of(self.graph, self.groups[root], definition), self._nodes([kernel])
        written = tuple(y.name for y in buffers)
        self.calls.append(Call(definition, read, written, *names, lookups=kernel.lookups))

    def _call_into(self, buffer: Tensor, kernel: _Kernel) -> None:
        inputs, names = (x.name for x in kernel.inputs), (kernel.label, self._nodes([kernel]))
        call = Call(
            kernel.definition, tuple(inputs), (buffer.name,), *names, lookups=kernel.lookups
        )
        self.calls.append(call)

    def _is_stored(self, tensor: Tensor) -> bool:
        return tensor.body is None or tensor in self.stored

    def _group(self, root: Tensor) -> list[Tensor]:
        order = topological([root], stop=lambda t: t is not root and self._is_stored(t))
        return [t for t in order if t is root or not self._is_stored(t)]

    def _activations(self, root: Tensor) -> frozenset[Tensor]:
        sources = (source for stage in self.groups[root] for source in stage.sources)
        return frozenset(s for s in sources if self._is_stored(s) and not s.constant)

    def _buffer(self, role: str, shape: Sequence[Ix], dtype: str) -> Tensor:
        name = f"{role}{len(self.buffers)}"
        self.buffers[name] = Buffer(tuple(shape), dtype)
        return placeholder(shape, dtype, name=name, constant=role == "weight")

    def _weight(self, value: np.ndarray[Any, Any], dtype: str) -> Tensor:
        buffer = self._buffer("weight", value.shape, dtype)
        self.constants[buffer.name] = cast_weight(value, dtype)
        return buffer

    def _home(self, tensor: Tensor) -> _Home:
        if tensor not in self.homes:
            assert tensor.value is not None
            dtype = storage.constant_type(tensor, self.precisions.storage_precision(tensor))
            self.homes[tensor] = _Home(self._weight(tensor.value, dtype))
        return self.homes[tensor]

    def _kernel(self, root: Tensor) -> _Kernel:
        copies: dict[Tensor, Tensor] = {}
        inputs: dict[Tensor, None] = {}
        lookups: dict[str, int] = {}

        def on_buffers(node: Any, visit: Visit) -> Any:
            if isinstance(node, BoundsCheck):
                operator, name = self.graph.origins.get(stage, ("", ""))
                number = lookups.setdefault(f"{operator} node {name!r}", len(lookups))
                return BoundsCheck(node.condition, node.domain, number).rebuild(visit)
            if not isinstance(node, Load):
                return None
            indices = tuple(map(visit, node.indices))
            if node.tensor in copies:
                return Load(copies[node.tensor], indices)
            home = self._home(node.tensor)
            inputs[home.buffer] = None
            return Load(home.buffer, tuple(home.locate(indices)))

        pair = self.pieces.get(root)
        places = [] if pair is None or pair.places is None else self._group(pair.places)
        for stage in dict.fromkeys([*self.groups[root], *places]):
            body = rewriter(on_buffers)(stage.body)
            copies[stage] = Tensor("t", stage.shape, body.dtype, stage.axes, body)
        result = copies[root]
        place = self.places.get(root)
        whole, order, part = place.whole if place else root, tuple(range(root.rank)), None
        if root in self.embeddings:
            whole = self.embeddings[root].whole
        if (whole not in self.outputs or root in self.embeddings) and not pair:
            order = dimension_order(result, inliner(copies.values())(result.body))
            order = order_for_readers(root, order, self.graph.readers.get(root, ()))
        if place is not None:
            order = self.orders.setdefault(whole, order)
            part = Placement(order.index(place.dim), place.start, highest(whole.shape[place.dim]))
        shape, axes = (tuple(each[dim] for dim in order) for each in (root.shape, root.axes))
        output = Tensor("y", shape, self._type(whole), axes, result.body)  # type: ignore[arg-type]
        scatters = {0: Scatter(copies[places[-1]], math.prod(pair.shape))} if pair else {}
        precision = self.precisions.compute_precision(root)
        definition = canonical(list(inputs), [output], precision, part, scatters)
        label = label_of(self.graph, self.groups[root], definition)
        return _Kernel(root, definition, tuple(inputs), order, label, tuple(lookups))

    def _nodes(self, kernels: Sequence[_Kernel]) -> tuple[str, ...]:
        origins = (self.graph.origins.get(s) for k in kernels for s in self.groups[k.root])
        return tuple(dict.fromkeys(origin[1] for origin in origins if origin))

    def _siblings(self, first: _Kernel, family: Sequence[Tensor]) -> list[_Kernel]:
        """The kernel, and later ones that are the same product with other weights, as K and V."""
        totals = outermost_reductions(*(stage.body for stage in first.definition.stages))
        if first.root in self.outputs or not any(map(contraction, totals)):
            return [first]
        others = (
            self._kernel(root)
            for root in family
            if root not in self.homes and root not in self.outputs and root is not first.root
            and root.shape == first.root.shape
        )  # fmt: skip
        first, *rest = self._with_biases([first, *others])
        return [first] + [
            other
            for other in rest
            if other.definition == first.definition
            and other.inputs != first.inputs
            and all(a is b or a.constant for a, b in zip(first.inputs, other.inputs, strict=True))
        ]

    def _with_biases(self, kernels: Sequence[_Kernel]) -> list[_Kernel]:
        """A product gets a bias of zeros where that alone makes it like another."""

        def with_bias(bare: _Kernel) -> _Kernel:
            for like in kernels:
                if (slot := added_bias(like.definition, bare.definition)) is not None:
                    bias, inputs = like.inputs[slot], list(bare.inputs)
                    zeros = np.zeros_like(self.constants[bias.name])
                    inputs.insert(slot, self._weight(zeros, bias.dtype))
                    return replace(like, root=bare.root, inputs=tuple(inputs), order=bare.order)
            return bare

        return list(map(with_bias, kernels))

    def _call(self, kernels: Sequence[_Kernel]) -> None:
        first = kernels[0]
        definition, inputs, label = first.definition, list(first.inputs), first.label
        if len(kernels) > 1:
            for number, variants in enumerate(zip(*(k.inputs for k in kernels), strict=True)):
                if len(set(variants)) > 1:
                    values = np.stack([self.constants[variant.name] for variant in variants])
                    inputs[number] = self._weight(values, variants[0].dtype)
            definition = stack_copies(definition, inputs, len(kernels))
            label = f"{len(kernels)} x {label}"
        (output,) = definition.outputs
        result = self._buffer("result", output.shape, output.dtype)
        read = tuple(x.name for x in inputs)
        names = label, self._nodes(kernels)
        self.calls.append(Call(definition, read, (result.name,), *names, lookups=first.lookups))
        for number, kernel in enumerate(kernels):

            def locate(at: Sequence[Ix], number: int = number, kernel: _Kernel = kernel) -> Any:
                ordered = [at[dim] for dim in kernel.order]
                return [*ordered[:-1], number, ordered[-1]] if len(kernels) > 1 else ordered

            self.homes[kernel.root] = _Home(result, locate)
