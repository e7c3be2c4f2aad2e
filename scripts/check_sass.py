"""Checks the block-scaled kernel's machine code for sm_120a or sm_121a: check_sass.py OBJECT

No machine in CI can run it, so this is what shows that the instruction is used, and not its model.
Needs cuobjdump and nvdisasm on the PATH.
"""

import re
import subprocess
import sys
from collections.abc import Iterator

KERNEL = "scaled_mma_kernel"
FORMS = {
    "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X",
    "OMMA.SF.16864.F32.E2M1.E2M1.E8",
    *(f"QMMA.SF.16832.F32.{a}.{b}.E8" for a in ("E4M3", "E5M2") for b in ("E4M3", "E5M2")),
}
MOST_OTHERS_FOR_EACH = 3
INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([\w.]+)(.*?);", re.MULTILINE)


def kernels(path: str) -> Iterator[tuple[str, str]]:
    """The architecture and the listing of each copy of the kernel for Blackwell GeForce."""
    listing = subprocess.run(
        ["cuobjdump", "-sass", path], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    for section in listing.split("code for ")[1:]:
        architecture = section.split(maxsplit=1)[0]
        for function in section.split("Function : ")[1:]:
            if architecture.startswith("sm_12") and KERNEL in function.split(maxsplit=1)[0]:
                yield architecture, function


def loops(listing: str) -> Iterator[list[str]]:
    """The opcodes between each backward branch and its target."""
    code = [(int(at, 16), opcode, rest) for at, opcode, rest in INSTRUCTION.findall(listing)]
    for end, opcode, operands in code:
        if opcode.split(".")[0] == "BRA" and (start := int(operands.split()[-1], 16)) < end:
            yield [inner for at, inner, _ in code if start <= at <= end]


def faults(architecture: str, listing: str) -> Iterator[str]:
    if re.search(r"\b(LDL|STL)\b", listing):
        yield "it spills to local memory"
    for form in sorted(FORMS):
        main = min((loop for loop in loops(listing) if form in loop), key=len, default=None)
        if main is None:
            yield f"no loop has {form}"
            continue
        products = main.count(form)
        others = len(main) - products
        print(f"{architecture}: {products} {form} and {others} others in the main loop")
        if others > MOST_OTHERS_FOR_EACH * products:
            yield f"more than {MOST_OTHERS_FOR_EACH} other instructions for each {form}"


def main() -> int:
    (path,) = sys.argv[1:]
    found = list(kernels(path))
    failures = [f"{name}: {fault}" for name, listing in found for fault in faults(name, listing)]
    if not found:
        failures.append(f"{path} has no {KERNEL} for sm_120a or sm_121a")
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
