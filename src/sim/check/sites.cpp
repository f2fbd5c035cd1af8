#include "sim/check/sites.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <map>
#include <sstream>

#include "base/files.hpp"
#include "base/process.hpp"
#include "kachel/host/types.hpp"

namespace kachel::detail::sim {
namespace {

constexpr std::size_t kMostCallers = 3;

using Lines = std::vector<std::vector<SourceLine>>;

/// What a frame pointer points to, on x86-64 and on AArch64.
struct Frame {
  const Frame* caller;
  std::uintptr_t return_address;
};

/// Code without frame pointers breaks the chain, so no link is followed that does not lead up this stack.
template <class Visit>
void for_each_return(const Frame* frame, const Frame* top, const Visit& visit) {
  visit(frame->return_address);
  while (frame->caller > frame && frame->caller < top && std::bit_cast<std::uintptr_t>(frame->caller) % 8 == 0) {
    frame = frame->caller;
    if (frame->caller != top) visit(frame->return_address);
  }
}

struct Binary {
  std::string path;
  std::uintptr_t load_offset = 0;

  auto operator<=>(const Binary&) const = default;
};

/// The path is empty for an address that lies in none.
Binary binary_at(std::uintptr_t address) {
  Dl_info info{};
  void* extra = nullptr;
  if (dladdr1(std::bit_cast<void*>(address), &info, &extra, RTLD_DL_LINKMAP) == 0) return {};
  const auto* map = static_cast<const link_map*>(extra);
  std::error_code ignored;
  const bool is_program = *map->l_name == '\0';
  return {is_program ? std::filesystem::read_symlink("/proc/self/exe", ignored).string() : map->l_name, map->l_addr};
}

/// From "file:12 (discriminator 3)". The line is 0 if it is not known.
SourceLine parse_line(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return {};
  SourceLine result;
  std::from_chars(text.data() + colon + 1, text.data() + text.size(), result.line);
  const std::size_t start = text.starts_with(kDebugBuildFolder) ? kDebugBuildFolder.size() : 0;
  result.file = text.substr(start, colon - start);
  return result;
}

/// The lines of each offset, the innermost first. There are none without the tool or the debug information.
Lines run_addr2line(const std::string& path, const std::vector<std::uintptr_t>& offsets) {
  Lines lines;
  auto tool = find_program("addr2line");
  if (!tool) tool = find_program("llvm-addr2line");
  if (tool) {
    std::vector<std::string> command = {*tool, "--addresses", "--inlines", "--exe=" + path};
    for (const std::uintptr_t offset : offsets) command.push_back(fmt::format("{:#x}", offset));
    std::istringstream output(run_process(std::move(command)).output);
    for (std::string text; std::getline(output, text);) {
      if (text.starts_with("0x")) {
        lines.emplace_back();
      } else if (const SourceLine line = parse_line(text); line.line != 0 && !lines.empty()) {
        lines.back().push_back(line);
      }
    }
  }
  lines.resize(offsets.size());
  return lines;
}

Lines look_up(const Binary& binary, const DebugBuild& debug_build, const std::vector<std::uintptr_t>& offsets) {
  if (!debug_build) return run_addr2line(binary.path, offsets);
  try {
    const TemporaryFolder folder;
    const std::filesystem::path path = folder.path() / "kernel.so";
    write_file(path, debug_build());
    return run_addr2line(path, offsets);
  } catch (const Error&) {
    return Lines(offsets.size());  // a finding without its lines is worth more than the reason why it has none
  }
}

bool is_below_the_author(const SourceLine& line) {
  const std::filesystem::path path = std::filesystem::path(line.file).lexically_normal();
  const std::filesystem::path layer = path.parent_path().filename();
  // The other headers of that layer are the GEMM's main loops, whose counts are wanted line by line.
  const bool is_public_pipeline = layer == "pipeline" && (path.stem() == "stages" || path.stem() == "ping_pong" ||
                                                          path.stem() == "warp_specialisation");
  return path.extension() == ".hpp" && path.parent_path().parent_path().filename() == "kachel" &&
         (layer == "sim" || layer == "arch" || layer == "core" || layer == "tile" || is_public_pipeline);
}

}  // namespace

Site Sites::find(std::string_view instruction, const void* frame, const void* top) {
  const auto* first = static_cast<const Frame*>(frame);
  const auto* end = static_cast<const Frame*>(top);
  std::uint64_t hash = std::bit_cast<std::uintptr_t>(instruction.data());
  for_each_return(first, end,
                  [&](std::uintptr_t address) { hash = std::rotl(hash * 0x9e3779b97f4a7c15, 32) ^ address; });
  auto& recent = recent_[hash % recent_.size()];
  if (recent.first == hash) return recent.second;
  const auto [place, is_new] = by_hash_.try_emplace(hash, static_cast<Site>(sites_.size()));
  if (is_new) {
    sites_.push_back({instruction, {}});
    for_each_return(first, end, [&](std::uintptr_t address) { sites_.back().returns.push_back(address); });
  }
  recent = *place;
  return place->second;
}

void Sites::resolve_new_addresses() {
  std::map<Binary, std::vector<std::uintptr_t>> calls;
  for (const Chain& chain : sites_) {
    for (const std::uintptr_t address : chain.returns) {
      if (!lines_.try_emplace(address).second) continue;
      const Binary binary = binary_at(address);
      // A return address can belong to the line after the call.
      if (!binary.path.empty()) calls[binary].push_back(address - 1 - binary.load_offset);
    }
  }
  for (const auto& [binary, offsets] : calls) {
    Lines found = look_up(binary, debug_build_, offsets);
    const std::string name = debug_build_ ? "kernel" : std::filesystem::path(binary.path).filename();
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      if (found[i].empty()) found[i] = {{fmt::format("{}+{:#x}", name, offsets[i])}};
      lines_[offsets[i] + 1 + binary.load_offset] = std::move(found[i]);
    }
  }
}

std::vector<SourceLine> Sites::own_lines(Site site) {
  const std::vector<std::uintptr_t>& returns = sites_[site].returns;
  if (!std::ranges::all_of(returns, [&](std::uintptr_t address) { return lines_.contains(address); })) {
    resolve_new_addresses();
  }
  std::vector<SourceLine> all;
  for (const std::uintptr_t address : returns) all.insert(all.end(), lines_[address].begin(), lines_[address].end());
  std::vector<SourceLine> own = all;
  std::erase_if(own, is_below_the_author);
  own.erase(std::ranges::unique(own).begin(), own.end());
  if (own.empty()) own.push_back(all.empty() ? SourceLine{"an unknown line"} : all.back());
  return own;
}

SourceLine Sites::line(Site site) { return own_lines(site).front(); }

std::string Sites::describe(Site site) {
  const std::vector<SourceLine> lines = own_lines(site);
  std::string text = lines.front().text();
  // The outermost line is only that of KACHEL_EXPORT_KERNEL.
  for (std::size_t i = 1; i + 1 < lines.size() && i <= kMostCallers; ++i) text += ", from " + lines[i].text();
  return text;
}

}  // namespace kachel::detail::sim
