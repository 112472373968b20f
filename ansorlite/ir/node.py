"""Immutable, interned nodes: equal structure means the same object, so sharing is free."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from ansorlite.ir.index import Axis, Ix

Visit = Callable[[Any], Any]
_NO_AXES: frozenset[Any] = frozenset()


class _Interned(type):
    table: ClassVar[WeakValueDictionary[Any, Any]] = WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, cls.identity(fields))  # type: ignore[attr-defined]
        node = _Interned.table.get(key)
        if node is None:
            node = _Interned.table.setdefault(key, super().__call__(*fields))
        return node


class Node(metaclass=_Interned):
    """Subclasses are frozen dataclasses with `eq=False`, built with positional arguments."""

    __match_args__: ClassVar[tuple[str, ...]]

    @staticmethod
    def identity(fields: tuple[Any, ...]) -> Any:
        return fields

    @property
    def fields(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.__match_args__)

    @cached_property
    def parts(self) -> tuple[Node, ...]:
        """The nodes directly inside this one."""
        return tuple(_nodes_in(self.fields))

    @cached_property
    def free(self) -> frozenset[Axis]:
        """The axes that the value depends on."""
        return _NO_AXES.union(*(part.free for part in self.parts)).difference(self.bound)

    @property
    def bound(self) -> tuple[Axis, ...]:
        """The axes that this node sums or loops over."""
        return ()

    def rebuild(self, visit: Visit) -> Any:
        """Apply `visit` to what this node contains, and simplify the node anew."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields


def _nodes_in(values: Iterable[Any]) -> Iterator[Node]:
    for value in values:
        if isinstance(value, Node):
            yield value
        elif isinstance(value, tuple):
            yield from _nodes_in(value)


def free(value: Node | int) -> frozenset[Axis]:
    return value.free if isinstance(value, Node) else _NO_AXES


def walk(*roots: Any, stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Each node under the roots once, parts first. Nodes that meet `stop` are not entered."""
    seen: dict[Node, None] = {}

    def enter(node: Node) -> None:
        if node not in seen:
            if stop is None or not stop(node):
                for part in node.parts:
                    enter(part)
            seen[node] = None

    for root in _nodes_in(roots):
        enter(root)
    return list(seen)


def rewriter(rule: Callable[[Any, Visit], Any], memo: dict[Node, Any] | None = None) -> Visit:
    """A memoised rewrite. `rule(node, visit)` gives a replacement, or None to look inside.

    Its results stay until garbage is collected, unless the caller gives a `memo` and clears it.
    """
    done = {} if memo is None else memo

    def visit(node: Any) -> Any:
        if not isinstance(node, Node):
            return node
        if node not in done:
            replacement = rule(node, visit)
            done[node] = node.rebuild(visit) if replacement is None else replacement
        return done[node]

    return visit


def substituter(values: Mapping[Axis, Ix]) -> Visit:
    """A rewrite that gives free axes their values."""

    def rule(node: Any, _: Visit) -> Any:
        if node.free.isdisjoint(values):
            return node
        if any(axis in values for axis in node.bound):
            outer = {axis: value for axis, value in values.items() if axis not in node.bound}
            return substitute(node, outer)
        return values.get(node)

    return rewriter(rule)


def substitute(node: Any, values: Mapping[Axis, Ix]) -> Any:
    return substituter(values)(node)


def replace_nodes(root: Any, replacements: Mapping[Any, Any]) -> Any:
    return rewriter(lambda node, _: replacements.get(node))(root)
