"""Printing a recurrence: all steps are one launch, and each waits for the one before.

A step's programs count themselves in as they end. A program waits only for programs with lower
numbers, which the GPU has started before it, so it cannot wait for ever. CUB's single-pass scan
rests on the same order.
"""

from __future__ import annotations

from ansorlite.ir.index import Ix, Symbol, product
from ansorlite.ir.node import walk
from ansorlite.plan.kernel import Argument
from ansorlite.sketches.blocks import Half, Lane, Read
from ansorlite.sketches.printer.body import BodyPrinter
from ansorlite.sketches.printer.parameters import Parameters
from ansorlite.sketches.printer.scopes import Value

#: Some ten seconds' worth. Only a faulty edit can use them up, and then must not hang the GPU.
_MOST_POLLS = 1 << 24
_TRAP = 'tl.inline_asm_elementwise("trap; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)'


class RecurrenceParameters(Parameters):
    def size(self, symbol: Symbol) -> str:
        """Sizes are passed by value, which makes the grid exact: idle steps would cost time."""
        slot, name = self._nest.definition.symbols.index(symbol), f"size_{symbol.name}"
        self._declared[symbol] = Argument(name, "size", self.index_type, slot)
        return name


class RecurrencePrinter(BodyPrinter):
    @property
    def _step(self) -> tuple[Ix, Ix]:
        """This program's step, and how many programs each step has."""
        (step, _), *others = self.lowered.grid.values()
        return step.index, product(number.extent for number, _ in others)

    def _counter(self, step: Ix) -> str:
        """Counters lie a step's programs apart, so that those which are polled share no line."""
        place = self.index(step * self._step[1]).tight
        return f"{self.parameters.scratch('arrivals', 'int32')} + {place}"

    def _prologue(self) -> None:
        """Load all that no earlier step writes, wait, and load the rest at once."""
        super()._prologue()
        earlier = self.nest.definition.earlier
        used = (x for x in self.nodes if isinstance(x, Read) and self.uses[x])
        reads = list(filter(self._is_outside_loops, used))
        for read in reads:
            if not any(isinstance(x, Read) and x.tensor in earlier for x in walk(read)):
                self.value(read)
        step, programs = self._step
        before, count = self._counter(step - 1), self.index(programs).tight
        polls = self.scopes.name("polls")
        self.scopes.lines.extend(
            [
                f"if {self.index(step).text} > 0:",
                f"    {polls} = 0",
                f'    while tl.atomic_add({before}, 0, sem="acquire") < {count}:',
                f"        {polls} += 1",
                f"        if {polls} == {_MOST_POLLS}:  # The step before will never end.",
                f"            {_TRAP}",
            ]
        )
        for read in reads:
            self.value(read)

    def _store_results(self) -> None:
        """The last of a step to arrive clears the counter that none waits for any more."""
        super()._store_results()
        step, programs = self._step
        own, before = self._counter(step), self._counter(step - 1)
        number, last = self.index(step).text, self.nest.definition.outputs[0].shape[0] - 1
        others, last_step = self.index(programs - 1).text, self.index(last).text
        self.scopes.lines.extend(
            [
                "tl.debug_barrier()",
                f'if tl.atomic_add({own}, 1, sem="acq_rel") == {others}:',
                f"    tl.store({before}, 0, mask={number} > 0)",
                f"    tl.store({own}, 0, mask={number} == {last_step})",
            ]
        )

    def _halves(self, half: Half, lanes: tuple[Lane, ...]) -> list[Value]:
        """In a swapped product it is the rows that alternate."""
        if lanes[-1] is half.lane:
            return super()._halves(half, lanes)
        whole, (rows, columns) = self.value(half.value).text, (x.extent for x in lanes)
        pairs = f"tl.reshape({whole}, [{rows}, 2, {columns}]).permute(0, 2, 1)"
        names = [self.scopes.name(side) for side in ("even", "odd")]
        self.scopes.lines.append(f"{', '.join(names)} = tl.split({pairs})")
        return [Value(name, lanes, "float32") for name in names]
