#pragma once

// What the build puts into the library.

#include <span>
#include <string_view>

#include "backend/xe/plan.hpp"

namespace nybble::xe {

/// How one program is made for one architecture.
struct Recipe {
  std::string_view architecture;
  std::string_view program;
  std::string_view options;      ///< For any compiler.
  std::string_view gpu_options;  ///< For Intel's, besides.
  std::string_view binary;       ///< From ocloc, or empty.
};

const Recipe& recipe_for(Architecture architecture, const Program& program);

// embed.cmake writes these two.
std::string_view embedded_source();
std::span<const Recipe> embedded_recipes();

}  // namespace nybble::xe
