#pragma once

#if defined(NYBBLE_STATIC)
#define NYBBLE_API
#elif defined(_WIN32) && defined(NYBBLE_BUILDING)
#define NYBBLE_API __declspec(dllexport)
#elif defined(_WIN32)
#define NYBBLE_API __declspec(dllimport)
#else
#define NYBBLE_API __attribute__((visibility("default")))
#endif
