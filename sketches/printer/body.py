"""Printing what a program does: the order of its phases, and its stores."""

from __future__ import annotations

from ansorlite.ir import dtypes
from ansorlite.ir.expr import TRUE, Expr
from ansorlite.ir.index import (
    highest,
    terms,
)
from ansorlite.ir.node import substitute, walk
from ansorlite.ir.tensor import Tensor
from ansorlite.sketches.blocks import (
    Across,
    Dot,
    Lane,
    Loop,
    Read,
    Result,
    lanes_of,
)
from ansorlite.sketches.choices import round_up
from ansorlite.sketches.lowering import Write, lane_of, step_of
from ansorlite.sketches.printer import spelling
from ansorlite.sketches.printer.parameters import WAIT
from ansorlite.sketches.printer.scopes import Value
from ansorlite.sketches.printer.windows import WindowPrinter
from ansorlite.sketches.rules.flash_attention import Stream
from ansorlite.sketches.tma import TmaCopy

_CACHE_LINE = 128
_MOST_PREFETCHED_LINES = 2048  # By one program.


class BodyPrinter(WindowPrinter):
    def body(self) -> list[str]:
        self._prologue()
        if self.nest.persistent:
            self._tiles_in_turn()
            self._trigger("late")
        else:
            self._main_loops()
            self._trigger("late")
            if self.lowered.partials:
                self._gather_parts()
            self._store_results()
        return self.scopes.lines

    def _prologue(self) -> None:
        """Print what precedes the PDL wait. Until then, only constants may be touched."""
        reads = [
            node
            for node in walk(*(write.value for write in self.writes))
            if isinstance(node, Read | TmaCopy) and node.tensor not in self.scratch
        ]
        early = [r for r in reads if self.nest.early_loads and self._is_outside_loops(r)]
        constants = [r for r in reads if _reads_only_constants(r)]
        self._trigger("first")
        if self.nest.prefetch:
            for weight in dict.fromkeys(r.tensor for r in constants if r not in early):
                self._prefetch(weight)
            for read in reads:
                self._prefetch_keys(read)
        for read in early:
            if read in constants:
                self.value(read)
        for node in walk(*(write.place.parts for write in self.writes)):  # Where results go.
            if isinstance(node, Read) and not node.free and _reads_only_constants(node):
                self.value(node)
        if self.nest.overlap != "off":
            if not self.nest.persistent:
                self._locate_pixels()
            self.scopes.lines.append(WAIT)
        self._trigger("early")
        for read in early:
            self.value(read)

    def _main_loops(self) -> None:
        main = [write.value for write in self.lowered.partials or self.writes]
        # A row's moments may still be on their way while the product runs.
        kinds = Result | Dot if self.nest.row_sums else Result | Dot | Across
        for node in walk(*main, stop=lambda node: isinstance(node, kinds)):
            if isinstance(node, Expr) and isinstance(node, kinds) and self._is_outside_loops(node):
                self.value(node)

    def _tiles_in_turn(self) -> None:
        program, name = self.lowered.program, self.scopes.name("tile")
        nested = any(isinstance(node, Loop) for node in self.nodes)
        how = "flatten=True" if nested else f"num_stages={self.nest.stages}"
        tiles = self.index(program.extent).text
        span = f"tl.program_id(0), {tiles}, {self.nest.persistent}, {how}"
        with self.scopes.loop(f"for {name} in tl.range({span}):", program, *self.tile_numbers):
            self.scopes.known[program] = self._widened_index(name)
            self._store_results()

    def _trigger(self, moment: str) -> None:
        if self.nest.overlap == moment:
            self.scopes.lines.append("tl.extra.cuda.gdc_launch_dependents()")

    def _prefetch(self, weight: Tensor) -> None:
        """Each program asks for its share of the weight's cache lines."""
        size, line = highest(weight.size), _CACHE_LINE // dtypes.ITEMSIZE[weight.dtype]
        program, part = self.lowered.program, self.lowered.part
        share = round_up(-(-size // line // (highest(self.lowered.programs) * self.nest.parts)))
        if share <= _MOST_PREFETCHED_LINES and size < 2**29:
            lines = Lane("line", max(share, 2), -1.0)
            first = (program.index * self.nest.parts + part.index) * lines.extent
            offset = self.index((first + lines.index) * line)
            place = f"{self._pointer(weight)} + tl.minimum({offset.text}, {size - 1})"
            self.scopes.lines.append(spelling.PREFETCH.format(place))

    def _prefetch_keys(self, read: Read | TmaCopy) -> None:
        """Ask for attention's first block of a cache. Only its newest rows may yet change."""
        sweeps = self.nest.sweeps.values()
        tile = next((x.tile for x in sweeps if isinstance(x, Stream) and x.is_step), None)
        if (
            tile is None
            or isinstance(read, TmaCopy)
            or any(isinstance(x, Read) for x in walk(read.offset))
        ):
            return
        steps = terms(read.offset)
        along = next((lane for lane in lanes_of(read.offset) if steps.get(lane) == 1), None)
        if along is None or steps.get(lane_of(tile), 1) == 1 or len(lanes_of(read.offset)) > 2:
            return
        line = _CACHE_LINE // dtypes.ITEMSIZE[read.dtype]
        lines = Lane("line", max(along.extent // line, 1), along.rank)
        first = {axis: 0 for axis in read.free if not self._is_outside_loops(axis)}
        offset = self.index(substitute(read.offset, first | {along: lines.index * line}))
        last = self.index(read.tensor.size - 1).text
        place = f"{self._pointer(read.tensor)} + tl.minimum({offset.text}, {last})"
        self.scopes.lines.append(spelling.PREFETCH.format(place))

    def _gather_parts(self) -> None:
        for write in self.lowered.partials:
            self._store(write)
        arrivals = self.parameters.scratch("arrivals", "int32")
        counter = f"{arrivals} + {self.index(self.lowered.program.index + self.share.counter).text}"
        self.scopes.lines.extend(
            [
                "tl.debug_barrier()",
                f'if tl.atomic_add({counter}, 1, sem="acq_rel") < {self.nest.parts - 1}:',
                "    return  # The last part to arrive finishes the tile.",
                f"tl.store({counter}, 0)",
            ]
        )
        if any(isinstance(sweep, Stream) for sweep in self.nest.sweeps.values()):
            for node in self.nodes:  # All are on their way before the first barrier.
                if isinstance(node, Read) and node.tensor in self.scratch and self.uses[node]:
                    self.value(node)

    def _store_results(self) -> None:
        serial = [step_of(tile) for tile in self.nest.tiles if tile.serial]
        inner = [w for w in self.lowered.writes if not w.place.free.isdisjoint(serial)]
        inner += [
            write
            for write in self.lowered.writes
            if write not in inner and not write.value.free.isdisjoint(serial)
        ]
        for write in self.lowered.writes:
            if write not in inner:
                self._store(write)
        if inner:
            with self._loop(serial[0]):
                for write in inner:
                    self._store(write)

    def _store(self, write: Write) -> None:
        place = write.place
        lanes = lanes_of(place, write.value)
        stored = "uint8" if place.dtype == "bool" else place.dtype
        value = self._convert(self.value(write.value), stored)
        if self.nest.rounding.results and stored == "float32" and place.tensor not in self.scratch:
            whole = self._filling(value, lanes)
            value = Value(f"round_to_tf32({whole.text})", lanes, stored)
        if isinstance(place, TmaCopy):
            block = self._filling(value, lanes).tight + ".T" * (place.lanes != lanes)
            if len(place.corner) > 2:
                block += f".reshape({list(place.window.block)})"
            line = f"{self.parameters.descriptor(place)}.store({self._corner(place)}, {block})"
        else:
            mask = "" if place.mask is TRUE else f", mask={self._mask(place.mask, lanes)}"
            line = f"tl.store({self._address(place, lanes)}, {value.over(lanes).text}{mask})"
        self.scopes.lines.append(line)


def _reads_only_constants(read: Read | TmaCopy) -> bool:
    """Whether neither the tensor nor the place that is read depends on the network's inputs."""
    return all(node.tensor.constant for node in walk(read) if isinstance(node, Read | TmaCopy))
