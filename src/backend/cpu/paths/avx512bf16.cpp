#include "backend/cpu/vector/target.hpp"

#define NYBBLE_PATH avx512bf16
NYBBLE_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")

#include "backend/cpu/vector/avx512.hpp"

#include "backend/cpu/vector/bf16_avx512.hpp"

#include "backend/cpu/loops/decoded_floats.hpp"

namespace nybble::cpu::avx512bf16 {

using Row = PlainRow<Bf16Math, 256>;

constinit const Loop kBf16 = {Row::kCols,
                              sizeof(Row),
                              1,
                              288,
                              prepare_plain<Row, DType::bf16>,
                              multiply_decoded<Bf16Math, Row>};

}  // namespace nybble::cpu::avx512bf16

NYBBLE_TARGET_END
