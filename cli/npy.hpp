#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace nybble::cli {

/// Reads a .npy file, which must hold a row-major float32 matrix of this shape.
std::vector<float> read_npy_matrix(const std::string& path, std::int64_t rows, std::int64_t cols);

}  // namespace nybble::cli
