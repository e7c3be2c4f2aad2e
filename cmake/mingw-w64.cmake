# A toolchain file: cross-compiles for 64-bit Windows with MinGW, and runs tests in Wine.

set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR x86_64)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc)
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR wine)

# The host's header-only libraries serve, but its C library must not hide MinGW's.
set(CMAKE_CXX_FLAGS_INIT "-idirafter /usr/include")
