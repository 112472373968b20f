"""A plan as the tables that the exported engine runs; `template/net_records.h` explains them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ansorlite.c_export.blobs import Blob
from ansorlite.c_export.layout import CELL_BYTES, Layout
from ansorlite.c_export.spelling import array, braces, formula, string
from ansorlite.errors import Error
from ansorlite.ir import dtypes
from ansorlite.ir.index import Ix, Shape, bounds, highest, lone_atom, product, symbols_in
from ansorlite.ir.size_rules import SEEDS
from ansorlite.ir.size_text import condition_text, dimension_names
from ansorlite.plan.dispatch import Tiles, conditions_of, own_values, room_guards, tiles_of
from ansorlite.plan.graph_branches import MOST_TRACKS
from ansorlite.plan.kernel import TRITON_SCRATCH_POINTERS, Argument, Packing
from ansorlite.plan.plan import Launch, Plan
from ansorlite.runtime.archive import Package
from ansorlite.runtime.driver import tensor_map_type
from ansorlite.runtime.index_faults import flag_layout, suspects
from ansorlite.runtime.state import StatePair

#: A base, and an offset from it.
Operand = tuple[str, int]

FIRST_LINE = "/* The plan of a network, as ansorlite exported it. */"

#: The type of each table's rows.
_TABLES = {
    **{f"{x}s": f"{x}_record" for x in ("symbol", "tensor", "state", "guard", "condition")},
    **{f"{x}s": f"{x}_record" for x in ("bucket", "kernel", "descriptor", "parameter")},
    **{f"{x}s": f"{x}_record" for x in ("phase", "preset", "count")},
    "kept": "kept_record",
    "carried": "carried_record",
    "deliveries": "delivery_record",
    "flag_names": "char *const",
    "waits": "int",
    "launches": "launch_record",
}
_WORK_OUT = """static void work_out(const int64_t *sizes, int64_t *frame) {
    (void)sizes, (void)frame;"""
_NONE = "NONE"


class Tables:
    def __init__(
        self,
        package: Package,
        layout: Layout,
        weights: Mapping[tuple[str, Packing | None], int],
        cubins: Mapping[str, int],
    ) -> None:
        """`weights` and `cubins` are offsets in their files. A kernel without one is left out."""
        self._plan, self._layout, self._position = package.plan, layout, layout.position
        self._package, self._weights, self._cubins = package, weights, cubins
        self._loaded: set[int] = set()
        self._flag_starts, self._flag_names = flag_layout(package.plan.launches)
        self._rows: dict[str, list[str]] = defaultdict(list)
        self._numbers: dict[str, dict[Any, int]] = defaultdict(dict)
        self._most = {"PARAMETERS": 0, "DESCRIPTORS": 0}
        #: The phase that computes each size that data decide.
        self._known_after = {x: n for n, phase in enumerate(layout.phases) for x, _ in phase.counts}

    def _number(self, value: Ix | Tiles) -> Operand:
        return ("CONSTANT", value) if isinstance(value, int) else ("FRAME", self._position(value))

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

    def _phase_of(self, value: Ix) -> int | str:
        """That after which the value is known, unless it is from the start."""
        known = self._known_after
        return max((known[x] for x in symbols_in(value) if x in known), default=_NONE)

    def _add_tensors(self) -> None:
        plan = self._plan
        used = {name for launch in plan.launches for name in launch.inputs + launch.outputs}
        read = {name: plan.symbols.index(symbol) for symbol, name in plan.size_rules.readings}
        for ends, readings in (self._layout.inputs, read), (self._layout.outputs, {}):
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
                room = tuple(highest(x) if self._phase_of(x) != _NONE else x for x in shape)
                facts = (
                    self._shape(shape),
                    self._shape(room),
                    readings.get(name, _NONE),
                    buffer in used,
                )
                self._extend("tensors", [braces(*facts)])
        shapes = (plan.buffers[name].shape for name in plan.inputs.values())
        shown = {lone_atom(x) for shape in shapes for x in shape} | self._known_after.keys()
        shown.update(x for x, name in plan.size_rules.readings if name in self._layout.inputs)
        if hidden := [symbol.name for symbol in plan.symbols if symbol not in shown]:
            raise Error(f"it cannot be exported, since no input's shape or value gives {hidden}")

    def _add_state(self, pair: StatePair) -> None:
        before, after = (self._plan.buffers[name] for name in self._layout.ends(pair))
        start = [
            (0, list(self._layout.inputs).index(dim.follows[0]), dim.follows[1])
            if dim.follows
            else (dim.size or 0, _NONE, 0)
            for dim in pair.dims
        ] or [(0, _NONE, 0)]
        offset, size, position = self._layout.states[pair]
        place = offset, size, _NONE if position is None else position
        shapes = self._shape(before.shape), self._shape(after.shape)
        self._extend("states", [braces(string(pair.input), len(pair.dims), *shapes, start, *place)])

    def _add_guards(self) -> None:
        complaints = {}
        for guard in self._plan.size_rules.guards:
            demand = condition_text(guard) or f"other sizes of {dimension_names(guard)}"
            complaints[guard] = f"the network cannot take these sizes, since it needs {demand}"
        for _, guard in room_guards(self._plan):
            complaints[guard] = "the state is full; reset the session"
        for guard, complaint in complaints.items():
            record = braces(self._position(guard), self._phase_of(guard), string(complaint))
            self._extend("guards", [record])

    # Phases.

    def _scalar(self, name: str) -> tuple[int, int, bool]:
        dtype = self._plan.buffers[name].dtype
        return self._layout.addresses[name], dtypes.ITEMSIZE[dtype], dtype.startswith("int")

    def _add_phases(self) -> None:
        plan, layout, rules = self._plan, self._layout, self._plan.size_rules
        self._extend("kept", (braces(layout.addresses[x], *at) for x, at in layout.kept.items()))
        unless_written = rules.unless_written
        for phase in layout.phases:
            preset = [y for y in phase.fields["outputs"] if y in unless_written and rules.branches]
            rows = {
                "presets": [(self._scalar(y), unless_written[y]) for y in preset],
                "counts": [(self._scalar(y), plan.symbols.index(x)) for x, y in phase.counts],
                "carried": [(self._scalar(x), list(layout.kept).index(y)) for x, y in phase.loop],
            }
            spans = [self._extend(name, (braces(*x) for x in own)) for name, own in rows.items()]
            self._extend("phases", [braces(*spans)])
        for name, position in layout.deliveries.items():
            size = product(plan.buffers[name].shape) * dtypes.ITEMSIZE[plan.buffers[name].dtype]
            self._extend(
                "deliveries", [braces(position, layout.addresses[name], self._position(size))]
            )

    # Launches.

    def _address(self, launch: Launch, slot: int) -> Operand:
        name = (launch.inputs + launch.outputs)[slot]
        if name in self._plan.constants:
            return "WEIGHTS", self._weights[name, launch.spec.packings[slot]]
        if name in self._layout.homes:
            return "SESSION", self._layout.homes[name]
        return "FRAME", self._layout.addresses[name]

    def _cell(self, position: int) -> Operand:
        self._loaded.add(position)
        return "SESSION", CELL_BYTES * position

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
                    name = (launch.inputs + launch.outputs)[argument.slot]
                    value = self._cell(self._layout.addresses[name])
                case "stored_size":
                    value = self._cell(self._position(sizes[argument.symbol]))
                case "size":
                    value = self._number(sizes[argument.symbol])
                case "faults":
                    value = "FLAGS", 4 * self._flag_starts[suspects(launch)]
                case role:
                    value = "SESSION", self._layout.scratch[track, role]
            yield value, _NONE
        yield from [(("CONSTANT", 0), _NONE)] * TRITON_SCRATCH_POINTERS

    def _descriptor(
        self, launch: Launch, argument: Argument, box: tuple[int, ...]
    ) -> Iterable[tuple[Operand, int | str]]:
        """Triton takes the descriptor, and then its shape and strides."""
        window, address = argument.window, self._address(launch, argument.slot)
        assert window is not None
        size = product(self._plan.buffers[(launch.inputs + launch.outputs)[argument.slot]].shape)
        if window.may_overrun and address[0] == "SESSION":
            size = highest(size)
        extents = [self._number(x) for x in window.shape(window.rows or size // window.pitch)]
        steps = [step * dtypes.ITEMSIZE[argument.dtype] for step in window.strides[:-1]]
        lists = (tuple(each[::-1]) for each in (extents, steps, box[1:]))
        record = braces(len(extents), *lists, tensor_map_type(argument.dtype), box[0])
        yield address, self._number_in("descriptors", record)
        yield from ((x, _NONE) for x in (*extents, *map(self._number, window.strides)))

    def _add_launch(self, launch: Launch, phase: int, track: int, waits: Sequence[int]) -> int:
        spec, binary = launch.spec, self._package.binaries[launch.spec.digest]
        code = self._cubins.get(spec.digest, 0), spec.digest in self._cubins
        kernel = braces(*code, binary.threads, binary.shared_memory, spec.grid[1])
        if (bucket := (phase, conditions_of(launch))) not in self._numbers["buckets"]:
            rows = [braces(self._position(value), low, high) for value, low, high in bucket[1]]
            self._number_in("buckets", braces(phase, self._extend("conditions", rows)), bucket)
        parameters = [braces(*each) for each in self._parameters(launch, track)]
        described = sum(argument.window is not None for argument in spec.arguments)
        for name, count in ("PARAMETERS", len(parameters)), ("DESCRIPTORS", described):
            self._most[name] = max(self._most[name], count)
        record = braces(
            self._number_in("kernels", kernel, spec.digest),
            self._numbers["buckets"][bucket],
            self._number(tiles_of(spec, {x.name: value for x, value in own_values(launch)})),
            self._extend("parameters", parameters),
            self._add_waits(waits),
            track,
            spec.overlapped,
            spec.overlapped and launch.flags.spaced,
        )
        return self._extend("launches", [f"{record} /* {string(launch.label[:80])} */"])[0]

    def _add_waits(self, waits: Sequence[int]) -> tuple[int, int]:
        return self._extend("waits", map(str, waits)) if self._has_branches else (0, 0)

    @property
    def _has_branches(self) -> bool:
        return len({track for track, _ in self._layout.scratch}) > 1

    def _add_launches(self, plan: Plan, phase: int) -> list[int]:
        """Returns the launches whose end is the graph's. One without tiles is left out."""
        tails: dict[int, list[int]] = {}
        ends: list[list[int]] = []
        for launch, slot in zip(plan.launches, plan.slots, strict=True):
            waits = tails.get(slot.track, []) + [x for n in slot.after for x in ends[n]]
            waits = list(dict.fromkeys(waits))
            if launch.spec.grid[0] != 0:
                waits = [self._add_launch(launch, phase, slot.track, waits)]
            tails[slot.track] = waits
            ends.append(waits)
        return [x for tail in tails.values() for x in tail]

    def source(self, records_header: str, info_type: str, kernels: Blob, weights: Blob) -> str:
        """The text of the plan's header. It can be asked for once."""
        plan = self._plan
        self._extend("symbols", (braces(string(x.name), x.low, x.high) for x in plan.symbols))
        self._extend("flag_names", map(string, self._flag_names))
        self._add_tensors()
        for pair in self._package.state:
            self._add_state(pair)
        self._add_guards()
        self._add_phases()
        ends = [self._add_launches(part, phase) for phase, part in enumerate(self._layout.parts)]
        seed = plan.size_rules.seed
        constants = {
            "char target_name[]": string(plan.target.name),
            "size_t session_bytes": self._layout.session_bytes,
            "span last_waits": braces(*self._add_waits([x for own in ends for x in own])),
            "scalar_record seed_buffer": braces(
                *self._scalar(seed) if seed in self._layout.kept else ()
            ),
            "file_record kernels_file": _file_record(kernels),
            "file_record weights_file": _file_record(weights),
        }
        formulas = self._layout.formulas.items()
        lines = [f"    frame[{n}] = {formula(x, plan.symbols)};" for x, n in formulas]
        sections = [
            [FIRST_LINE, f'#include "{records_header}"'],
            ["enum {", *(f"    {name} = {x}," for name, x in self._numbers_of_all().items()), "};"],
            [f"static const {declared} = {value};" for declared, value in constants.items()],
            [_WORK_OUT, *lines, "}"],
            [array(f"{info_type} infos", self._rows["infos"])],
            *([array(f"{kind} {name}", self._rows[name])] for name, kind in _TABLES.items()),
        ]
        return "\n\n".join(map("\n".join, sections)) + "\n"

    def _numbers_of_all(self) -> dict[str, int]:
        counted = {name: kind for name, kind in _TABLES.items() if kind.endswith("_record")}
        return {
            "ARCHITECTURE": self._plan.target.arch,
            "HAS_BRANCHES": int(self._has_branches),
            "MOST_TRACKS": MOST_TRACKS,
            "SEEDS": SEEDS,
            "FRAME_SIZE": self._layout.frame_size,
            "TABLE_START": min(self._loaded, default=0),
            "TABLE_END": max(self._loaded, default=-1) + 1,
            "FLAG_COUNT": len(self._flag_names),
            **{
                f"{x.removesuffix('_record').upper()}_COUNT": len(self._rows[name])
                for name, x in counted.items()
            },
            **{f"MOST_{name}": count for name, count in self._most.items()},
        }


def _file_record(blob: Blob) -> str:
    return braces(string(blob.name), blob.size, f"{blob.crc32}u")
