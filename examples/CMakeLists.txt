# A project of its own, on an installed nybble:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=<prefix> && cmake --build build-examples

cmake_minimum_required(VERSION 4.4)
project(nybble_examples LANGUAGES C CXX)

find_package(nybble 0.1 REQUIRED)

add_executable(linear_layer linear_layer.cpp)
target_link_libraries(linear_layer PRIVATE nybble::nybble)

add_executable(linear_layer_c linear_layer.c)
target_link_libraries(linear_layer_c PRIVATE nybble::nybble)
