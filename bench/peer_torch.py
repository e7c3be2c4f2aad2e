"""PyTorch's own int4 kernel on a GPU."""

import functools

import torch

from gpu_timing import Layer, copies_for, graph_contender
from peer import Case, Contender, Floats, random_int_weight

INNER_K_TILES = 8
MOST_ROWS = 256  # Its time grows with M from the start, so beyond this it is no contender.


@functools.lru_cache(maxsize=1)
def make_layers(weight: Case, group: int) -> tuple[list[Layer], Floats]:
    codes, scales, decoded = random_int_weight(weight, 0)
    low_first = torch.tensor(codes, device="cuda")
    packed = torch._convert_weight_to_int4pack((low_first << 4) | (low_first >> 4), INNER_K_TILES)
    by_group = torch.tensor(scales.T, dtype=torch.bfloat16, device="cuda")
    scales_and_offsets = torch.stack([by_group, torch.zeros_like(by_group)], dim=-1).contiguous()

    def make_copy() -> Layer:
        own_codes, own_scales = packed.clone(), scales_and_offsets.clone()
        return lambda x: torch._weight_int4pack_mm(x, own_codes, group, own_scales)

    return [make_copy() for _ in range(copies_for(codes.nbytes))], decoded


def prepare(case: Case) -> Contender | None:
    bits, group = case.int_format() or (0, 0)
    fits = case.n % 8 == 0 and case.k % (16 * INNER_K_TILES) == 0 and case.m <= MOST_ROWS
    if bits != 4 or group not in (32, 64, 128, 256) or not fits:
        return None
    layers, decoded = make_layers(case.weight(), group)
    return graph_contender(case, layers, decoded, 0.03, torch.__version__)
