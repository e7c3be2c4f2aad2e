"""Stored matrices: what `to_state` wrote must stay readable."""

import pickle

import numpy as np
import pytest

import nybble


def as_bytes(*values, dtype=np.uint8):
    return np.array(values, dtype).view(np.uint8)


def state_of(spec, **planes):
    return {"version": as_bytes(1), "spec": as_bytes(*spec.encode()), **planes}


# Version 1, with every plane, and the weights that each sample stands for. Never change these.
CODES = as_bytes(0x21, 0x0F, *[0] * 14)  # 1, 2, 15, then zeros
SAMPLES = [
    (
        state_of(
            "int4-g16-zp 1 3 divides 4",
            codes=CODES,
            scales=as_bytes(0x00, 0x3F),  # 0.5
            offsets=as_bytes(3),
            row_factors=as_bytes(4, dtype="<f4"),
            permutation=as_bytes(2, 0, 1, -1, dtype="<i4"),
        ),
        [-0.125, 1.5, -0.25],
    ),
    (
        state_of(
            "q4_k 1 3 none 0",
            codes=CODES,
            scales=as_bytes(3),
            offsets=as_bytes(5),
            block_scales=as_bytes(2, dtype="<f2"),
            block_mins=as_bytes(0.25, dtype="<f2"),
        ),
        [4.75, 10.75, 88.75],
    ),
    (
        state_of(
            "table4-dq 1 3 multiplies 0",
            codes=CODES,
            scales=as_bytes(7),
            code_table=as_bytes(*range(0, -16, -1), dtype="<f4"),
            nested_table=as_bytes(*range(256), dtype="<f4"),
            nested_scales=as_bytes(2, dtype="<f4"),
            nested_offset=as_bytes(1, dtype="<f4"),
            row_factors=as_bytes(2, dtype="<f4"),
        ),
        [-30, -60, -450],
    ),
]


@pytest.mark.parametrize(("state", "weights"), SAMPLES)
def test_version_1_is_read_and_written(state, weights):
    q = nybble.from_state(state)
    assert q.dequantize().tolist() == [weights]
    np.testing.assert_equal(nybble.to_state(q), state)


@pytest.mark.parametrize(
    "format", ["int3-g32-zp", "nf4", "nvfp4", "mxfp6", "fp8-block", "q2_k", "q6_k", "iq4_xs"]
)
def test_pickling_keeps_every_bit(format):
    q = nybble.random_matrix(format, (130, 512))
    for matrix in (q, q[3:, 5:300]):
        assert pickle.loads(pickle.dumps(matrix)) == matrix
        assert pickle.loads(pickle.dumps(matrix.spec)) == matrix.spec


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": as_bytes(2)}, r"version is \[2\]; expected \[1\]"),
        ({"spec": None}, "lacks 'spec'"),
        ({"spec": as_bytes(*b"int4 1")}, "the spec is 'int4 1'"),
        ({"scales": None}, "lacks 'scales'"),
        ({"codes": CODES[1:]}, r"codes has shape \(15,\); expected \(16,\)"),
        ({"codes": CODES.astype(np.float32)}, "codes holds float32"),
        ({"permutation": as_bytes(9, 0, 1, -1, dtype="<i4")}, r"permutation\[0\] is 9"),
    ],
)
def test_a_damaged_state_is_refused(change, message):
    state = {name: part for name, part in (SAMPLES[0][0] | change).items() if part is not None}
    with pytest.raises(nybble.Error, match=message):
        nybble.from_state(state)
