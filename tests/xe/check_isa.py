"""Checks the machine code that ocloc made, and prints what each main loop holds.

check_isa.py OCLOC FOLDER ARCHITECTURE...    FOLDER has a folder of binaries for each.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

LEAST_REUSE = 4
# The lanes of each architecture's dpas. A kernel for the wrong number compiles, and has none.
DPAS_LANES = {"xe_lpg": None, "xe_hpg": 8, "xe_hpc": 16, "xe2": 16}


@dataclass
class Instruction:
    text: str

    def __post_init__(self):
        words = re.sub(r"\(.*?\)", "", self.text.split("//")[0]).split()
        self.name = words[0].split(".")[0]
        self.operands = words[1:]

    def register(self, operand):
        found = re.match(r"r(\d+)", self.operands[operand]) if self.operands else None
        return int(found[1]) if found else None

    @property
    def multiplies(self):
        """For DG2 the compiler adds a dpas of a register by itself, whose result is not used."""
        return self.name == "dpas" and self.register(2) != self.register(3)

    @property
    def loads(self):
        """From global memory. A prefetch returns no registers."""
        return "load.ugm" in self.text and "rd:0" not in self.text

    @property
    def block_bytes(self):
        found = re.search(r"load\.ugm\.d(\d+)(?:x(\d+))?t\.", self.text)
        return int(found[1]) // 8 * int(found[2] or 1) if found else 0


def main_loop(assembly):
    """The shortest loop that reads blocks and has a mad; empty if there is none."""
    labels, code, loops = {}, [], []
    for line in filter(None, map(str.strip, assembly.splitlines())):
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif not line.startswith("//"):
            code.append(Instruction(line))
            loops += [code[labels[to] :] for to in code[-1].operands if to in labels]
    loops = [loop for loop in loops if any(i.loads and i.block_bytes > 32 for i in loop)]
    return min((loop for loop in loops if any(i.name == "mad" for i in loop)), key=len, default=[])


def least_reuse(loop):
    """How few dpas read a fragment of weights before one of its 8 registers is written again."""
    uses, counts = Counter(), []
    for instruction in loop:
        if instruction.multiplies:
            uses[instruction.register(2)] += 1
        written = instruction.register(0)
        for start in [s for s in uses if written is not None and s <= written < s + 8]:
            counts.append(uses.pop(start))
    return min(counts + list(uses.values()))


def faults_of(architecture, name, folder):
    info = (folder / ".ze_info").read_text()
    if re.search(r"spill_size|private_size|type:\s*scratch", info):
        yield "spills registers, or keeps an array in memory"
    tuned = "-" in name
    lanes = DPAS_LANES[architecture] if tuned else None
    if lanes is None and "has_dpas" in info:
        yield "has a dpas"
    if not tuned:
        return

    loop = main_loop((folder / ".text.product.asm").read_text())
    loads = [i.block_bytes for i in loop if i.loads]
    if not all(loads):
        yield "gathers from global memory in its main loop"
    multiplies = [i for i in loop if (i.multiplies if lanes else i.name == "mad")]
    if not multiplies or (lanes and not all(f"({lanes}|" in i.text for i in multiplies)):
        wanted = f"dpas of {lanes} lanes" if lanes else "mad"
        yield f"has no main loop with block reads and {wanted}"
        return
    reuse = least_reuse(loop) if lanes else None
    if lanes and name.startswith("many_rows") and reuse < LEAST_REUSE:
        yield f"has a fragment of weights that feeds only {reuse} dpas"
    count = len(multiplies)
    print(
        f"{architecture:7} {name:32} {count:4} {multiplies[0].name:4}  each with "
        f"{len(loop) / count:5.1f} instructions, {sum(loads) / count:5.1f} bytes"
        + (f"; {reuse} to a fragment" if lanes else "")
    )


def main():
    ocloc, root, *architectures = sys.argv[1:]
    faults = []
    for architecture in architectures:
        binaries = sorted(Path(root, architecture).glob("*.bin"))
        if not binaries and os.environ.get("NYBBLE_REQUIRE_XE"):
            faults.append(f"{architecture} was not compiled ahead of time")
        for binary in binaries:
            with tempfile.TemporaryDirectory() as folder:
                command = [ocloc, "disasm", "-file", binary, "-dump", folder]
                subprocess.run(command, check=True, capture_output=True)
                found = faults_of(architecture, binary.stem, Path(folder))
                faults += [f"{architecture} {binary.stem} {fault}" for fault in found]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
