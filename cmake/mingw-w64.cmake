# A toolchain file: cross-compiles for 64-bit Windows on Debian or Ubuntu, and runs tests in Wine.

set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR x86_64)
# The other variant, win32, has no std::mutex before GCC 13.
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc-posix)
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++-posix)
set(CMAKE_CROSSCOMPILING_EMULATOR wine)

# The host's header-only libraries serve, but its C library must not hide MinGW's.
set(CMAKE_CXX_FLAGS_INIT "-idirafter /usr/include")
