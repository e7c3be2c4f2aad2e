"""nybble itself, called through its Python package, on the CPU."""

import numpy as np

import nybble
from peer import CHECKED_ROWS, Case, Contender, cpu_contender, verify


def prepare(case: Case) -> Contender | None:
    nybble.set_num_threads(case.threads)
    matrix = nybble.random_matrix(case.b, (case.n, case.k))
    copies = [nybble.pack(matrix, "cpu") for _ in range(case.cpu_copies(matrix.nbytes))]
    x, y = case.activations(), np.empty((case.m, case.n), np.float32)

    def run() -> None:
        for packed in copies:
            nybble.matmul(x, packed, out=y, precision=case.precision)

    run()
    verify(y, x, matrix[:CHECKED_ROWS].dequantize())
    return cpu_contender(run, len(copies))
