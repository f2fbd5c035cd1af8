#include "runtime/embedded_headers.hpp"

#include <algorithm>

namespace kachel::detail {
namespace {

/// Any "kachel/..." or <kachel/...> counts, so that an #include of a macro finds its header too.
void add_headers_named_in(std::string_view text, std::vector<const EmbeddedHeader*>& found) {
  constexpr std::string_view kFolder = "kachel/";
  const std::span<const EmbeddedHeader> all = embedded_headers();
  for (auto at = text.find(kFolder, 1); at != std::string_view::npos; at = text.find(kFolder, at + 1)) {
    if (text[at - 1] != '"' && text[at - 1] != '<') continue;
    const std::string_view name = text.substr(at, text.find_first_of("\">", at) - at);
    const auto header = std::ranges::find(all, name, &EmbeddedHeader::name);
    if (header == all.end() || std::ranges::find(found, &*header) != found.end()) continue;
    found.push_back(&*header);
    add_headers_named_in(header->text, found);
  }
}

}  // namespace

std::vector<const EmbeddedHeader*> headers_for(std::string_view source) {
  std::vector<const EmbeddedHeader*> found;
  add_headers_named_in(source, found);
  return found;
}

}  // namespace kachel::detail
