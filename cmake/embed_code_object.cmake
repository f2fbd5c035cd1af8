# A script (cmake -P) that writes OUTPUT, a C++ file that holds the bytes of CODE_OBJECT and then includes SOURCE.
# kachel/host/launch.hpp loads those bytes. This file is installed.

file(READ "${CODE_OBJECT}" digits HEX)
file(SHA256 "${CODE_OBJECT}" digest)
string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${digits}")
file(WRITE "${OUTPUT}" "// Written by embed_code_object.cmake.
#define KACHEL_CODE_OBJECT \"${bytes}\"
#define KACHEL_CODE_OBJECT_DIGEST \"${digest}\"
#include \"${SOURCE}\"
")
