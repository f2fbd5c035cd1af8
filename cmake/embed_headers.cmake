# A script (cmake -P) that writes OUTPUT, a C++ file with the text of each of HEADERS under its name relative to ROOT.

set(entries "")
set(hashes "")
foreach(header IN LISTS HEADERS)
  file(RELATIVE_PATH name "${ROOT}" "${header}")
  file(READ "${header}" text)
  string(SHA256 hash "${text}")
  string(APPEND hashes "${name} ${hash}\n")
  string(APPEND entries "    {\"${name}\", R\"kachel_header(${text})kachel_header\", \"${hash}\"},\n")
endforeach()
string(SHA256 digest "${hashes}")

file(WRITE "${OUTPUT}" "// Written by cmake/embed_headers.cmake.
#include \"runtime/embedded_headers.hpp\"

namespace kachel::detail {

constexpr EmbeddedHeader kHeaders[] = {
${entries}};

std::span<const EmbeddedHeader> embedded_headers() { return kHeaders; }
std::string_view embedded_headers_digest() { return \"${digest}\"; }

}  // namespace kachel::detail
")
