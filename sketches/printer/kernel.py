"""Printing the kernel as a whole: its signature, and which programs compute which outputs."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping, Sequence

from ansorlite.ir.index import Ix, bounds, highest
from ansorlite.plan.kernel import ENTRY, KernelSpec, Packing
from ansorlite.sketches.lowering import Lowered
from ansorlite.sketches.nest import Nest
from ansorlite.sketches.printer import spelling
from ansorlite.sketches.printer.addresses import Share, index_type_of
from ansorlite.sketches.printer.body import BodyPrinter
from ansorlite.sketches.printer.parameters import Parameters
from ansorlite.sketches.printer.recurrence import RecurrenceParameters, RecurrencePrinter
from ansorlite.sketches.printer.scopes import Scopes

_INDENT = "    "


def print_kernel(*members: Lowered) -> KernelSpec:
    """Several `members` are siblings, each of which gets a run of the programs."""
    nest, scopes = members[0].nest, Scopes()
    is_recurrent = bool(nest.definition.earlier)
    declare = RecurrenceParameters if is_recurrent else Parameters
    parameters = declare(nest, scopes, index_type_of(members))
    partial_bytes = max(member.partial_bytes for member in members)
    grid = sum(member.programs for member in members), max(x.nest.parts for x in members)
    printers, share = [], Share()
    for member in members:
        kind = RecurrencePrinter if is_recurrent else BodyPrinter
        printers.append(kind(member, Scopes(scopes), parameters, share))
        counter = share.counter + highest(member.programs)
        share = Share(share.program + member.programs, counter, counter * partial_bytes // 4)
    outer = BodyPrinter(members[0], scopes, parameters, Share())
    if not isinstance(grid[0], int):
        scopes.lines.extend(parameters.exit_past(outer.index(grid[0]).text, bounds(grid[0])[0] < 1))
    lines = printers[0].body() if len(members) == 1 else _branches(outer, printers, grid[1])
    lines = parameters.with_loads(scopes.lines + lines)
    packings = {name: x for member in members for name, x in member.packings.items()}
    return KernelSpec(
        _source(nest, [argument.name for argument in parameters.arguments], lines, packings, grid),
        parameters.arguments,
        grid,
        nest.warps,
        nest.stages,
        tuple(packings.get(x.name) for x in nest.definition.inputs),
        partial_bytes,
        nest.overlap != "off",
    )


def _branches(outer: BodyPrinter, printers: Sequence[BodyPrinter], parts: int) -> list[str]:
    """An `if` for each, and no `else`: Triton may give its two sides separate shared memory."""
    lines: list[str] = []
    for printer in printers:
        start, end = printer.share.program, printer.share.program + printer.lowered.programs
        tests = [
            *[f"tl.program_id(0) >= {outer.index(start).text}"] * (printer is not printers[0]),
            *[f"tl.program_id(0) < {outer.index(end).text}"] * (printer is not printers[-1]),
            *[f"tl.program_id(1) < {printer.nest.parts}"] * (printer.nest.parts < parts),
        ]
        test = tests[0] if len(tests) == 1 else " & ".join(f"({each})" for each in tests)
        lines += f"if {test}:", *(_INDENT + line for line in printer.body() or ["pass"])
    return lines


def _source(
    nest: Nest,
    parameters: Sequence[str],
    lines: Sequence[str],
    packings: Mapping[str, Packing | None],
    grid: tuple[Ix, int],
) -> str:
    body = textwrap.indent("\n".join(lines or ["pass"]), _INDENT)
    comment = nest.definition.header
    comment += [
        f"{name} is packed as {list(packing.shape)}, with strides {list(packing.strides)}."
        for name, packing in packings.items()
        if packing is not None
    ]
    comment.append(
        f"Grid ({grid[0]}, {grid[1]}), num_warps={nest.warps}, num_stages={nest.stages}."
    )
    wrapped = (
        part for line in comment for part in textwrap.wrap(line, 98, subsequent_indent="    ")
    )
    head = [*(f"# {line}" for line in wrapped), "import triton", "import triton.language as tl"]
    if "libdevice." in body:
        head.append("from triton.language.extra import libdevice")
    functions = [
        f"@triton.jit\ndef {name}{text}"
        for name, text in spelling.HELPERS.items()
        if re.search(rf"(?<![.\w]){name}\b", body)
    ]
    functions.append(f"@triton.jit\ndef {ENTRY}({', '.join(parameters)}):\n{body}\n")
    return "\n\n\n".join(["\n".join(head), *functions])
