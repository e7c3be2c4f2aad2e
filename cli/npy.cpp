#include "npy.hpp"

#include <array>
#include <fstream>
#include <string_view>

#include "nybble/error.hpp"

namespace nybble::cli {

std::vector<float> read_npy_matrix(const std::string& path, std::int64_t rows, std::int64_t cols) {
  const auto require = [&](bool condition, const std::string& complaint) {
    if (!condition) throw Error(ErrorKind::bad_file, path + ": " + complaint);
  };
  std::ifstream file(path, std::ios::binary);
  require(file.is_open(), "cannot be opened");

  // NumPy writes later versions only for headers that no plain matrix has.
  constexpr std::string_view kVersion1("\x93NUMPY\x01\x00", 8);
  std::array<char, 10> start{};
  file.read(start.data(), start.size());
  require(std::string_view(start.data(), 8) == kVersion1, "is not a .npy file of version 1.0");
  std::string header(
      static_cast<unsigned char>(start[8]) + 256 * static_cast<unsigned char>(start[9]), ' ');
  file.read(header.data(), std::ssize(header));
  std::erase_if(header, [](char c) { return c == ' ' || c == '\n'; });

  const std::string shape =
      std::string("(") + std::to_string(rows) + ',' + std::to_string(cols) + ')';
  const auto has = [&](const std::string& entry) { return header.contains(entry); };
  require(has("'descr':'<f4'") && has("'fortran_order':False") && has("'shape':" + shape),
          "holds " + header.substr(0, 100) + "; expected row-major float32 of shape " + shape);

  std::vector<float> values(rows * cols);
  file.read(reinterpret_cast<char*>(values.data()), std::ssize(values) * sizeof(float));
  require(file.good(), "is cut off");
  return values;
}

}  // namespace nybble::cli
