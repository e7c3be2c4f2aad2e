#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "nybble/error.hpp"
#include "nybble/quantized_matrix.hpp"

namespace nybble::test {

inline std::vector<float> values_of(const QuantizedMatrix& matrix) {
  std::vector<float> values(matrix.rows() * matrix.cols());
  matrix.dequantize(values);
  return values;
}

/// Whether `call` throws an error of this kind whose message has all these parts.
inline testing::AssertionResult refuses(const std::function<void()>& call,
                                        const std::vector<std::string>& parts,
                                        ErrorKind kind = ErrorKind::invalid_argument) {
  try {
    call();
  } catch (const Error& error) {
    const std::string message = error.what();
    if (error.kind() != kind) return testing::AssertionFailure() << "wrong kind: " << message;
    for (const std::string& part : parts) {
      if (!message.contains(part)) {
        return testing::AssertionFailure() << "'" << part << "' is not in: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace nybble::test
