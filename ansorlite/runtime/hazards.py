"""Finding faults of the compiler in machine code, which a kernel's check may pass by luck.

Triton 3.6 to 3.8 let a `wgmma` whose left operand is in registers run on into the next step of a
pipelined loop, which has by then begun to load its own operand into them. Generated kernels wait
for such a product. This is the net for all others: edits, users' rules and later compilers.
It reads SASS, since ptxas reuses the registers even where the PTX keeps them apart.

Where operands of two layouts take turns at one address of shared memory, ptxas can compute the
second one's descriptors from a uniform register that it never set.
"""

from __future__ import annotations

import re
from typing import NamedTuple

#: In PTX: a product that takes a list of registers after its accumulators, a full wait, a branch.
_PTX_EVENT = re.compile(
    r"(?P<product>wgmma\.mma_async\S*\s*\{[^}]*\},\s*\{)"
    r"|(?P<wait>wgmma\.wait_group\S*\s+0;)|(?P<branch>\bbra\b)"
)
#: The first `wgmma` descriptor of an operand: its address, and the bits of its layout.
_PTX_DESCRIPTOR = re.compile(r"or\.b64\s+%rd\d+, (%rd\d+), (-?\d{16,});")
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?\s*([A-Z][\w.]*)\s*([^;]*);")
_REGISTER = re.compile(r"R(\d+)(\.reuse)?")
_UNIFORM = re.compile(r"UR(\d+)")
_UNIFORM_WIDTHS = {"64": 2, "WIDE": 2, "CS2UR": 2, "128": 4}
_PRODUCTS = "HGMMA", "IGMMA", "QGMMA"  # Of 16-bit floats and tf32, of int8, and of fp8.
_WRITES_NOTHING = "ST", *_PRODUCTS, "RED", "WARPSYNC", "BAR"
_INSTRUCTION_BYTES, _OPERAND_REGISTERS, _MOST_GROUPS = 16, 4, 9

#: The operand registers of each group of products in flight, oldest first. The last is still open.
_InFlight = tuple[frozenset[int], ...]


class _Instruction(NamedTuple):
    is_predicated: bool
    opcode: str
    operands: list[str]


def may_race(ptx: str) -> bool:
    """Whether a product that reads registers is in flight at a branch. If not, none can race."""
    is_in_flight = False
    for event in _PTX_EVENT.finditer(ptx):
        if event.lastgroup == "branch" and is_in_flight:
            return True
        is_in_flight = event.lastgroup == "product"
    return False


def shares_an_address(ptx: str) -> bool:
    """Whether descriptors of two layouts have one address. If not, ptxas loses none."""
    descriptors = set(_PTX_DESCRIPTOR.findall(ptx))
    return len({address for address, _ in descriptors}) < len(descriptors)


def adds_to_unset_register(sass: str) -> bool:
    """Whether a sum reads a uniform register that no instruction above it has written."""
    written = set[int]()
    for _, opcode, operands in _instructions(sass).values():
        found = [(n, int(x[1])) for n, x in enumerate(map(_UNIFORM.fullmatch, operands)) if x]
        if opcode.startswith("UIADD3") and any(n and x not in written for n, x in found):
            return True
        result = 1 if operands and operands[0].startswith(("P", "UP")) else 0  # After a predicate.
        width = max(_UNIFORM_WIDTHS.get(word, 1) for word in opcode.split("."))
        written.update(x + more for n, x in found if n == result for more in range(width))
    return False


def _instructions(sass: str) -> dict[int, _Instruction]:
    return {
        int(found[1], 16): _Instruction(bool(found[2]), found[3], re.findall(r"[^,\s]+", found[4]))
        for found in _INSTRUCTION.finditer(sass)
    }


def overwrites_operands(sass: str) -> bool:
    """Whether some path through `cuobjdump`'s listing writes a register that a product reads."""
    code = _instructions(sass)
    waiting: list[tuple[int, _InFlight]] = [(0, (frozenset(),))]
    seen = set()
    while waiting:
        address, groups = state = waiting.pop()
        if state in seen or address not in code:
            continue
        seen.add(state)
        is_predicated, opcode, operands = code[address]
        if any(group & _written_registers(opcode, operands) for group in groups if group):
            return True
        if opcode.startswith(_PRODUCTS):
            groups = (*groups[:-1], groups[-1] | _registers(operands[1], _OPERAND_REGISTERS))
            if "gsb0" in operands:  # It ends its group.
                groups = (*groups, frozenset[int]())[-_MOST_GROUPS:]
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        if opcode.startswith("BRA"):
            waiting.append((int(operands[-1], 16), groups))
        if is_predicated or len(operands) > 1 or not opcode.startswith(("BRA", "EXIT")):
            waiting.append((address + _INSTRUCTION_BYTES, groups))
    return False


def _written_registers(opcode: str, operands: list[str]) -> frozenset[int]:
    if not operands or opcode.startswith(_WRITES_NOTHING):
        return frozenset()
    name, *modifiers = opcode.split(".")
    widths = {"2": 2, "4": 4} if name == "LDSM" else {"64": 2, "WIDE": 2, "128": 4}
    count = max((widths.get(word, 1) for word in modifiers), default=2 if name == "CS2R" else 1)
    return _registers(operands[name == "SHFL"], count)  # A shuffle names a predicate first.


def _registers(operand: str, count: int) -> frozenset[int]:
    found = _REGISTER.fullmatch(operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())
