target_sources(nybble_objects PRIVATE backend.cpp)
