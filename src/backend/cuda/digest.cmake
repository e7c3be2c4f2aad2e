# Writes OUTPUT, a source that defines a digest of SETTINGS and of the files in SOURCES.
foreach(source IN LISTS SOURCES)
  file(SHA256 ${source} digest)
  string(APPEND SETTINGS ${digest})
endforeach()
string(SHA256 digest "${SETTINGS}")
string(SUBSTRING ${digest} 0 16 digest)
file(WRITE ${OUTPUT}
  "namespace nybble::cuda {\nconst char* build_digest() { return \"${digest}\"; }\n}\n")
