nybble_test_program(checkpoint_test checkpoint_test.cpp sample_files.cpp)
add_test(NAME checkpoint COMMAND checkpoint_test --gtest_brief=1)
if(MINGW)
  # Its standard library cannot make symbolic links.
  set_tests_properties(checkpoint PROPERTIES ENVIRONMENT GTEST_FILTER=-*Links*)
endif()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # The readers are compiled again, with sanitizers and assertions, and without any kernel.
  get_target_property(readers nybble_objects SOURCES)
  list(FILTER readers INCLUDE REGEX "/src/(checkpoint|format)/[^ ]*$")
  list(FILTER readers EXCLUDE REGEX "/(quantize|quantize_checkpoint|compressed_tensors|random_matrix|reference|scaled_view)\\.cpp$")
  add_executable(checkpoint_fuzz fuzz.cpp sample_files.cpp ${readers} ${PROJECT_SOURCE_DIR}/src/support/parallel.cpp)
  target_include_directories(checkpoint_fuzz PRIVATE
    ${PROJECT_SOURCE_DIR}/tests $<TARGET_PROPERTY:nybble_objects,INCLUDE_DIRECTORIES>)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  FetchContent_MakeAvailable(nlohmann_json)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(checkpoint_fuzz PRIVATE ${sanitizers} -O0 -g1 -UNDEBUG -D_GLIBCXX_ASSERTIONS)
  target_link_libraries(checkpoint_fuzz PRIVATE ${sanitizers} OpenMP::OpenMP_CXX nlohmann_json::nlohmann_json)
  set_target_properties(checkpoint_fuzz PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME checkpoint.fuzz COMMAND checkpoint_fuzz)
endif()
