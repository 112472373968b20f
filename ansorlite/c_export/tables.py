"""A plan as the tables that the exported engine runs; `template/net_records.h` explains them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cuda.bindings import driver

from ansorlite.c_export.blobs import Blob
from ansorlite.c_export.spelling import array, braces, formula, string
from ansorlite.errors import Error
from ansorlite.ir import dtypes
from ansorlite.ir.index import Ix, Shape, bounds, highest, lone_atom, product
from ansorlite.ir.size_text import condition_text, dimension_names
from ansorlite.plan.dispatch import Tiles, conditions_of, own_values, room_guards, tiles_of
from ansorlite.plan.kernel import Argument, Packing
from ansorlite.plan.look_ahead import prefetched_bytes, weights_ahead
from ansorlite.plan.plan import ALIGNMENT, Launch, capacity
from ansorlite.runtime.archive import Package
from ansorlite.runtime.index_faults import flag_layout, suspects
from ansorlite.runtime.state import StatePair

#: A base, and an offset from it.
Operand = tuple[str, int]

FIRST_LINE = "/* The plan of a network, as ansorlite exported it. */"

#: The type of each table's rows.
_TABLES = {
    **{f"{x}s": f"{x}_record" for x in ("symbol", "tensor", "state", "guard", "condition")},
    **{f"{x}s": f"{x}_record" for x in ("kernel", "descriptor", "parameter")},
    "flag_names": "char *const",
    "buckets": "span",
    "waits": "int",
    "launches": "launch_record",
}
_NONE, _CELL = "NONE", 8
_TRITON_SCRATCH_POINTERS = 2


class Tables:
    def __init__(
        self,
        package: Package,
        weights: Mapping[tuple[str, Packing | None], int],
        cubins: Mapping[str, int],
    ) -> None:
        """`weights` and `cubins` are offsets in their files. A kernel without one is left out."""
        plan = self._plan = package.plan
        self._package, self._weights, self._cubins = package, weights, cubins
        fed, kept = {p.input for p in package.state}, {p.output for p in package.state}
        self.inputs = {name: x for name, x in plan.inputs.items() if name not in fed}
        self.outputs = {name: y for name, y in plan.outputs.items() if name not in kept}
        ends = [*plan.inputs.values(), *plan.outputs.values()]
        self.most_dims = max([1, *(len(plan.buffers[name].shape) for name in ends)])
        self._holders = {(cache.input, cache.output): x for x, cache in plan.caches.items()}
        pairs = [self._ends(pair) for pair in package.state]
        moving = [*self.inputs.values(), *self.outputs.values()]
        moving += (name for pair in pairs if pair not in self._holders for name in pair)
        self._addresses, self._count = {name: n for n, name in enumerate(moving)}, len(moving)
        self._formulas: dict[Ix | Tiles, int] = {}
        for _, value in (each for launch in plan.launches for each in own_values(launch)):
            self._position(value)
        self._loaded: set[int] = set()
        self._ahead = dict(zip(map(id, plan.launches), weights_ahead(plan.launches), strict=True))
        self._session_bytes = 0
        self._reserve(_CELL * (self._count + len(self._formulas) + 1))
        arena = self._reserve(plan.arena_bytes)
        self._homes = {name: arena + offset for name, offset in plan.offsets.items()}
        self._homes |= {name: self._reserve(capacity(plan.buffers[name])) for name in plan.caches}
        self._scratch = {key: self._reserve(size) for key, size in self._scratch_bytes().items()}
        self._flag_starts, self._flag_names = flag_layout(plan.launches)
        self._rows: dict[str, list[str]] = defaultdict(list)
        self._numbers: dict[str, dict[Any, int]] = defaultdict(dict)
        self._most = {"PARAMETERS": 0, "DESCRIPTORS": 0, "WAITS": 0}

    def _ends(self, pair: StatePair) -> tuple[str, str]:
        return self._plan.inputs[pair.input], self._plan.outputs[pair.output]

    def _position(self, value: Ix | Tiles) -> int:
        return self._formulas.setdefault(value, self._count + len(self._formulas))

    def _number(self, value: Ix | Tiles) -> Operand:
        return ("CONSTANT", value) if isinstance(value, int) else ("FRAME", self._position(value))

    def _reserve(self, size: int) -> int:
        """An offset in the session's memory."""
        start = self._session_bytes
        self._session_bytes += -(-size // ALIGNMENT) * ALIGNMENT
        return start

    def _scratch_bytes(self) -> dict[tuple[int, str], int]:
        sizes: dict[tuple[int, str], int] = {}
        for launch, slot in zip(self._plan.launches, self._plan.slots, strict=True):
            tiles = highest(launch.spec.grid[0]) if launch.spec.partial_bytes else 0
            for role, each in ("partials", launch.spec.partial_bytes), ("arrivals", 4):
                sizes[slot.track, role] = max(sizes.get((slot.track, role), 0), tiles * each)
        return sizes

    def _extend(self, table: str, rows: Iterable[str]) -> tuple[int, int]:
        """The span that the rows take."""
        first = len(self._rows[table])
        self._rows[table] += rows
        return first, len(self._rows[table]) - first

    def _number_in(self, table: str, row: str, key: Any = None) -> int:
        """The number of a row, which is added unless one with its key is there."""
        if (key := row if key is None else key) not in self._numbers[table]:
            self._numbers[table][key] = self._extend(table, [row])[0]
        return self._numbers[table][key]

    # Inputs, outputs and state.

    def _shape(self, shape: Shape) -> str:
        symbols = self._plan.symbols
        lone = [symbols.index(x) if x in symbols else _NONE for x in map(lone_atom, shape)]
        return braces(list(map(self._position, shape)), lone)

    def _add_tensors(self) -> None:
        plan = self._plan
        used = {name for launch in plan.launches for name in launch.inputs + launch.outputs}
        read = {name: plan.symbols.index(symbol) for symbol, name in plan.size_rules.readings}
        for ends, readings in (self.inputs, read), (self.outputs, {}):
            for name, buffer in ends.items():
                shape, dtype = plan.buffers[buffer].shape, plan.buffers[buffer].dtype
                dims = [
                    ("NULL", x, x)
                    if isinstance(x, int)
                    else (string(str(x)), max(bounds(x)[0], 0), highest(x))
                    for x in shape
                ] or [("NULL", 0, 0)]
                kind = string(dtype), dtypes.ITEMSIZE[dtype], len(shape)
                self._extend("infos", [braces(string(name), *kind, dims, name in readings)])
                facts = self._shape(shape), readings.get(name, _NONE), buffer in used
                self._extend("tensors", [braces(*facts)])
        shapes = (plan.buffers[name].shape for name in plan.inputs.values())
        shown = {lone_atom(x) for shape in shapes for x in shape}
        shown.update(symbol for symbol, name in plan.size_rules.readings if name in self.inputs)
        if hidden := [symbol.name for symbol in plan.symbols if symbol not in shown]:
            raise Error(f"it cannot be exported, since no input's shape or value gives {hidden}")

    def _add_state(self, pair: StatePair) -> None:
        before, after = (self._plan.buffers[name] for name in self._ends(pair))
        start = [
            (0, list(self.inputs).index(dim.follows[0]), dim.follows[1])
            if dim.follows
            else (dim.size or 0, _NONE, 0)
            for dim in pair.dims
        ] or [(0, _NONE, 0)]
        place: tuple[int, int, int | str]
        if holder := self._holders.get(self._ends(pair)):
            place = self._homes[holder], capacity(self._plan.buffers[holder]), _NONE
        else:
            size = max(capacity(before), capacity(after))
            place = self._reserve(2 * size), size, self._addresses[self._ends(pair)[0]]
        shapes = self._shape(before.shape), self._shape(after.shape)
        self._extend("states", [braces(string(pair.input), len(pair.dims), *shapes, start, *place)])

    def _add_guards(self) -> None:
        complaints = {}
        for guard in self._plan.size_rules.guards:
            demand = condition_text(guard) or f"other sizes of {dimension_names(guard)}"
            complaints[guard] = f"the network cannot take these sizes, since it needs {demand}"
        for _, guard in room_guards(self._plan):
            complaints[guard] = "the state is full; reset the session"
        self._extend(
            "guards", (braces(self._position(x), string(y)) for x, y in complaints.items())
        )

    # Launches.

    def _address(self, launch: Launch, slot: int) -> Operand:
        name = (launch.inputs + launch.outputs)[slot]
        if name in self._plan.constants:
            return "WEIGHTS", self._weights[name, launch.spec.packings[slot]]
        if name in self._homes:
            return "SESSION", self._homes[name]
        return "FRAME", self._addresses[name]

    def _cell(self, position: int) -> Operand:
        self._loaded.add(position)
        return "SESSION", _CELL * position

    def _parameters(self, launch: Launch, track: int) -> Iterable[tuple[Operand, int | str]]:
        sizes = {symbol.name: value for symbol, value in own_values(launch)}
        boxes = iter(self._package.binaries[launch.spec.digest].boxes)
        for argument in launch.spec.arguments:
            match argument.role:
                case "tensor" if argument.window:
                    yield from self._descriptor(launch, argument, next(boxes))
                    continue
                case "tensor":
                    value = self._address(launch, argument.slot)
                case "address":
                    value = self._cell(
                        self._addresses[(launch.inputs + launch.outputs)[argument.slot]]
                    )
                case "stored_size":
                    value = self._cell(self._position(sizes[argument.symbol]))
                case "size":
                    value = self._number(sizes[argument.symbol])
                case "ahead" | "ahead_bytes" if (ahead := self._ahead[id(launch)]) is not None:
                    offset = self._weights[ahead.name, ahead.packing]
                    is_count = argument.role == "ahead_bytes"
                    value = (
                        ("CONSTANT", prefetched_bytes(ahead.bytes))
                        if is_count
                        else ("WEIGHTS", offset)
                    )
                case "ahead" | "ahead_bytes":
                    value = "CONSTANT", 0
                case "faults":
                    value = "FLAGS", 4 * self._flag_starts[suspects(launch)]
                case role:
                    value = "SESSION", self._scratch[track, role]
            yield value, _NONE
        yield from [(("CONSTANT", 0), _NONE)] * _TRITON_SCRATCH_POINTERS

    def _descriptor(
        self, launch: Launch, argument: Argument, box: tuple[int, int, int]
    ) -> Iterable[tuple[Operand, int | str]]:
        """Triton takes the descriptor, and then its matrix's shape and strides."""
        window, address = argument.window, self._address(launch, argument.slot)
        assert window is not None
        size = product(self._plan.buffers[(launch.inputs + launch.outputs)[argument.slot]].shape)
        if window.may_overrun and address[0] == "SESSION":
            size = highest(size)
        rows, columns = self._number(window.rows or size // window.columns), window.columns
        kind = getattr(
            driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{argument.dtype.upper()}"
        )
        pitch = columns * dtypes.ITEMSIZE[argument.dtype]
        record = braces(rows, columns, pitch, (box[2], box[1]), int(kind), box[0])
        yield address, self._number_in("descriptors", record)
        yield from ((x, _NONE) for x in (rows, *map(self._number, (columns, columns, 1))))

    def _add_launch(
        self, launch: Launch, track: int, waits: Sequence[int], may_overlap: bool
    ) -> int:
        spec, binary = launch.spec, self._package.binaries[launch.spec.digest]
        code = self._cubins.get(spec.digest, 0), spec.digest in self._cubins
        kernel = braces(*code, binary.threads, binary.shared_memory, spec.grid[1])
        if (conditions := conditions_of(launch)) not in self._numbers["buckets"]:
            rows = [braces(self._position(value), low, high) for value, low, high in conditions]
            self._number_in("buckets", braces(*self._extend("conditions", rows)), conditions)
        parameters = [braces(*each) for each in self._parameters(launch, track)]
        described = sum(argument.window is not None for argument in spec.arguments)
        for name, count in ("PARAMETERS", len(parameters)), ("DESCRIPTORS", described):
            self._most[name] = max(self._most[name], count)
        record = braces(
            self._number_in("kernels", kernel, spec.digest),
            self._numbers["buckets"][conditions],
            self._number(tiles_of(spec, {x.name: value for x, value in own_values(launch)})),
            self._extend("parameters", parameters),
            self._add_waits(waits),
            spec.overlapped and may_overlap,
            spec.overlapped and launch.flags.spaced,
        )
        return self._extend("launches", [f"{record} /* {string(launch.label[:80])} */"])[0]

    def _add_waits(self, waits: Sequence[int]) -> tuple[int, int]:
        self._most["WAITS"] = max(self._most["WAITS"], len(waits))
        return self._extend("waits", map(str, waits)) if self._has_branches else (0, 0)

    @property
    def _has_branches(self) -> bool:
        return len({track for track, _ in self._scratch}) > 1

    def _add_launches(self) -> tuple[int, int]:
        """Returns the launches whose end is the graph's. One without tiles is left out."""
        tails: dict[int, list[int]] = {}
        ends: list[list[int]] = []
        for launch, slot in zip(self._plan.launches, self._plan.slots, strict=True):
            waits = tails.get(slot.track, []) + [x for n in slot.after for x in ends[n]]
            waits = list(dict.fromkeys(waits))
            if launch.spec.grid[0] != 0:
                may_overlap = slot.track in tails and len(waits) == 1
                waits = [self._add_launch(launch, slot.track, waits, may_overlap)]
            tails[slot.track] = waits
            ends.append(waits)
        return self._add_waits(list(dict.fromkeys(x for tail in tails.values() for x in tail)))

    def source(self, records_header: str, info_type: str, kernels: Blob, weights: Blob) -> str:
        """The text of the plan's header. It can be asked for once."""
        plan = self._plan
        self._extend("symbols", (braces(string(x.name), x.low, x.high) for x in plan.symbols))
        self._extend("flag_names", map(string, self._flag_names))
        self._add_tensors()
        for pair in self._package.state:
            self._add_state(pair)
        self._add_guards()
        last_waits = self._add_launches()
        counted = "symbol", "state", "guard", "bucket", "kernel"
        numbers = {
            "ARCHITECTURE": plan.target.arch,
            "HAS_BRANCHES": int(self._has_branches),
            "FRAME_SIZE": self._count + len(self._formulas),
            "TABLE_START": min(self._loaded, default=0),
            "TABLE_END": max(self._loaded, default=-1) + 1,
            "FLAG_COUNT": len(self._flag_names),
            "LAUNCH_COUNT": len(self._rows["launches"]),
            **{f"{name.upper()}_COUNT": len(self._rows[f"{name}s"]) for name in counted},
            **{f"MOST_{name}": count for name, count in self._most.items()},
        }
        files = {"kernels": kernels, "weights": weights}
        formulas = (f"frame[{n}] = {formula(x, plan.symbols)};" for x, n in self._formulas.items())
        return (
            "\n\n".join(
                [
                    f'{FIRST_LINE}\n#include "{records_header}"',
                    "enum {\n"
                    + "".join(f"    {name} = {x},\n" for name, x in numbers.items())
                    + "};",
                    f"static const char target_name[] = {string(plan.target.name)};\n"
                    f"static const size_t session_bytes = {self._session_bytes};\n"
                    f"static const span last_waits = {braces(*last_waits)};",
                    "\n".join(
                        f"static const file_record {role}_file = "
                        f"{braces(string(blob.name), blob.size, f'{blob.crc32}u')};"
                        for role, blob in files.items()
                    ),
                    "static void work_out(const int64_t *sizes, int64_t *frame) {\n    "
                    + "\n    ".join(["(void)sizes, (void)frame;", *formulas])
                    + "\n}",
                    *(
                        array(f"{kind} {name}", self._rows[name])
                        for name, kind in ({"infos": info_type} | _TABLES).items()
                    ),
                ]
            )
            + "\n"
        )
