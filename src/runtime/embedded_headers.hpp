// The device headers that the build copied into the library, so that kernels compile with nothing else installed.
#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace kachel::detail {

struct EmbeddedHeader {
  const char* name;  ///< as in an #include, such as "kachel/arch/arch.hpp"
  const char* text;
  const char* digest;  ///< the SHA-256 of the text
};

std::span<const EmbeddedHeader> embedded_headers();

/// The headers that `source` names, and those that these name in turn, whatever #if surrounds them. A compiler is given
/// no others, so these alone can decide what it makes.
std::vector<const EmbeddedHeader*> headers_for(std::string_view source);

/// Changes whenever a header's name or text does.
std::string_view embedded_headers_digest();

}  // namespace kachel::detail
