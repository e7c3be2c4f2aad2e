# Writes the source and the recipes into embedded.cpp:  cmake -DFOLDER=... -P embed.cmake
# FOLDER holds program.cl, recipes.cmake and what ocloc has compiled.

# The bytes of a file, as a string_view.
function(view_of file result)
  file(READ ${file} bytes HEX)
  file(SIZE ${file} size)
  string(REPEAT "." 4096 line)
  string(REGEX REPLACE "${line}" "\\0\"\n\"" bytes "${bytes}")
  string(REGEX REPLACE "[0-9a-f][0-9a-f]" "\\\\x\\0" bytes "${bytes}")
  set(${result} "{\"${bytes}\", ${size}}" PARENT_SCOPE)
endfunction()

set(output ${FOLDER}/embedded.cpp)
view_of(${FOLDER}/program.cl source)
file(WRITE ${output} "#include \"backend/xe/recipes.hpp\"

namespace nybble::xe {

std::string_view embedded_source() { return ${source}; }

std::span<const Recipe> embedded_recipes() {
  static constexpr Recipe kRecipes[] = {\n")

function(recipe architecture program options gpu_options binary)
  set(bytes "{}")
  if(binary)
    view_of(${binary} bytes)
  endif()
  file(APPEND ${output}
    "{\"${architecture}\", \"${program}\", \"${options}\", \"${gpu_options}\", ${bytes}},\n")
endfunction()
include(${FOLDER}/recipes.cmake)

file(APPEND ${output} "};\nreturn kRecipes;\n}\n\n}\n")
