# What `cmake --install` leaves: the library, its headers, the command and a package config.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(APPLE)
  set(NYBBLE_ORIGIN @loader_path)
else()
  set(NYBBLE_ORIGIN $ORIGIN)
endif()

# Before 1.0 each minor version has its own ABI. A wheel would hold each of the links as a copy.
if(NOT SKBUILD)
  set_target_properties(nybble PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()

# Hidden visibility leaves the standard library's templates exported; this hides them too.
if(BUILD_SHARED_LIBS AND CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF")
  target_link_options(nybble PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
  set_property(TARGET nybble APPEND PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map)
endif()

install(TARGETS nybble EXPORT nybble INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/nybble TYPE INCLUDE)

if(TARGET nybble_cli)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_property(TARGET nybble_cli APPEND PROPERTY INSTALL_RPATH ${NYBBLE_ORIGIN}/${bin_to_lib})
  install(TARGETS nybble_cli)
endif()

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/nybble)
get_target_property(NYBBLE_LIBRARY_TYPE nybble TYPE)
configure_file(${CMAKE_CURRENT_LIST_DIR}/nybble-config.cmake.in nybble-config.cmake @ONLY)
write_basic_package_version_file(nybble-config-version.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT nybble NAMESPACE nybble:: FILE nybble-targets.cmake DESTINATION ${config_folder})
install(FILES
  ${PROJECT_BINARY_DIR}/nybble-config.cmake ${PROJECT_BINARY_DIR}/nybble-config-version.cmake
  DESTINATION ${config_folder})
