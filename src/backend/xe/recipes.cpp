#include "backend/xe/recipes.hpp"

#include <algorithm>

#include "backend/xe/xe.hpp"
#include "support/fail.hpp"

namespace nybble::xe {
namespace {

/// Every architecture that is built has the plain program.
std::vector<std::string> architectures(bool with_binary) {
  std::vector<std::string> names;
  for (const Recipe& recipe : embedded_recipes()) {
    if (recipe.program == kPlain.name() && (!with_binary || !recipe.binary.empty())) {
      names.emplace_back(recipe.architecture);
    }
  }
  return names;
}

}  // namespace

std::vector<std::string> built_architectures() { return architectures(false); }

std::vector<std::string> precompiled_architectures() { return architectures(true); }

bool has_tuned_kernels() {
  static const bool tuned = std::ranges::any_of(embedded_recipes(), [](const Recipe& recipe) {
    return recipe.program != kPlain.name() && recipe.program != kSteps.name();
  });
  return tuned;
}

const Recipe& recipe_for(Architecture architecture, const Program& program) {
  const std::string name = program.name();
  const auto recipes = embedded_recipes();
  const auto found = std::ranges::find_if(recipes, [&](const Recipe& recipe) {
    return recipe.architecture == name_of(architecture) && recipe.program == name;
  });
  if (found == recipes.end()) fail(ErrorKind::unsupported, "this build has no program ", name);
  return *found;
}

}  // namespace nybble::xe
