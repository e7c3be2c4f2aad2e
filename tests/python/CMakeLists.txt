find_package(Python REQUIRED COMPONENTS Interpreter)

# Further arguments choose the tests.
function(nybble_add_python_test name)
  add_test(NAME ${name}
    COMMAND ${Python_EXECUTABLE} -B -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR} ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)
endfunction()

nybble_add_python_test(python -k "not cuda")
nybble_add_python_test(python.cuda -k cuda)
set_tests_properties(python.cuda PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped")
