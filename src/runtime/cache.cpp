#include "runtime/cache.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include "base/environment.hpp"
#include "base/files.hpp"
#include "base/sha256.hpp"
#include "runtime/embedded_headers.hpp"

namespace kachel::detail {
namespace {

namespace fs = std::filesystem;

/// Part of every key, so that releases that lay out their entries differently can share a folder.
constexpr std::string_view kEntryFormat = "1";
constexpr std::string_view kEntryExtension = ".kachel";
constexpr std::string_view kChoiceExtension = ".kachel-tuned";
constexpr std::string_view kUnfinishedExtension = ".kachel-part";

/// An entry is a checksum, this header, the log and the binary.
struct EntryHeader {
  double seconds = 0;
  std::uint64_t log_bytes = 0;
};

/// It covers the key, so that a whole entry under the wrong name fails too.
std::string checksum(std::string key, std::string_view body) { return sha256(key.append(body)); }

std::string encode(const std::string& key, const Compilation& compilation) {
  const EntryHeader header = {compilation.seconds, compilation.log.size()};
  std::string body(sizeof header, '\0');
  std::memcpy(body.data(), &header, sizeof header);
  body.append(compilation.log).append(compilation.binary);
  return checksum(key, body) + body;
}

std::optional<Compilation> decode(const std::string& key, std::string_view entry) {
  EntryHeader header;
  if (entry.size() < kSha256Digits + sizeof header) return std::nullopt;
  std::string_view body = entry.substr(kSha256Digits);
  if (!entry.starts_with(checksum(key, body))) return std::nullopt;
  std::memcpy(&header, body.data(), sizeof header);
  body.remove_prefix(sizeof header);
  return Compilation{.binary = std::string(body.substr(header.log_bytes)),
                     .log = std::string(body.substr(0, header.log_bytes)),
                     .seconds = header.seconds,
                     .from_cache = true};
}

fs::path path_in(const fs::path& folder, std::string key, std::string_view extension) {
  return folder / key.append(extension);
}

/// Whoever names a folder has chosen whom to trust. The default one may lie in a home folder that others can write to.
bool is_default_folder() { return !environment("KACHEL_CACHE_DIR"); }

std::optional<std::string> read_trusted(const fs::path& path) {
  if (!is_default_folder()) return read_file(path);
  return others_can_write(path.parent_path()) ? std::nullopt : read_private_file(path);
}

void warn_once_of_untrusted(const fs::path& choice) {
  static std::atomic_flag warned;
  if (warned.test_and_set()) return;
  const std::string warning = fmt::format(
      "kachel: ignoring the tuned choice in {}, and any others like it, as another user could have written it. If "
      "nobody has, run chmod -R go-w on its folder.\n",
      choice.string());
  std::fputs(warning.c_str(), stderr);
}

void warn_once(std::string_view reason) {
  static std::atomic_flag warned;
  if (warned.test_and_set()) return;
  const std::string warning = fmt::format(
      "kachel: compiled kernels are not being saved ({}). Set KACHEL_CACHE_DIR to a folder that can be written.\n",
      reason);
  std::fputs(warning.c_str(), stderr);
}

fs::path folder_to_write() {
  const auto folder = cache_folder();
  if (!folder) throw Error("HOME is not set");
  if (!is_default_folder() || !others_can_write(*folder)) return *folder;
  // Closing the folder does not make its files trusted: each is judged by its own owner and permissions.
  struct stat status = {};
  if (lstat(folder->c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid()) {
    chmod(folder->c_str(), S_IRWXU);
  }
  if (others_can_write(*folder)) throw Error(fmt::format("another user can write to {}", folder->string()));
  return *folder;
}

/// The file is whole, or as it was.
void replace_file(const std::string& key, std::string_view extension, std::string_view bytes) {
  const fs::path folder = folder_to_write();
  // Random, because processes in different containers can share both a folder and a process id.
  std::random_device random;
  const fs::path unfinished = folder / fmt::format("{}.{:08x}{:08x}{}", key, random(), random(), kUnfinishedExtension);
  try {
    write_file(unfinished, bytes);
    fs::rename(unfinished, path_in(folder, key, extension));
  } catch (const std::runtime_error& error) {
    std::error_code ignored;
    fs::remove(unfinished, ignored);
    throw Error(error.what());
  }
}

bool is_unfinished(const fs::path& path) { return path.extension() == kUnfinishedExtension; }

bool is_on(Shelf shelf, const fs::path& path) {
  if (path.filename().string().find_first_not_of("0123456789abcdef") != kSha256Digits) return false;
  if (shelf == Shelf::choices) return path.extension() == kChoiceExtension;
  return path.extension() == kEntryExtension || is_unfinished(path);
}

/// Other processes may add and remove files meanwhile, so a file that has gone is no error.
CacheUsage for_each_file_on(Shelf shelf, const std::function<void(const fs::path&)>& visit) {
  CacheUsage usage;
  std::error_code error;
  for (const fs::path& path : fs::directory_iterator(cache_folder().value_or(fs::path()), error)) {
    if (!is_on(shelf, path)) continue;
    const std::uintmax_t bytes = fs::file_size(path, error);
    if (error) continue;
    visit(path);
    usage.entries += is_unfinished(path) ? 0 : 1;
    usage.bytes += bytes;
  }
  return usage;
}

}  // namespace

std::string cache_key(const KernelSource& source, std::string_view compiler_version,
                      std::span<const std::string> options) {
  std::vector<std::string_view> parts = {kEntryFormat, source.name, source.text, compiler_version};
  for (const EmbeddedHeader* header : headers_for(source.text))
    parts.insert(parts.end(), {header->name, header->digest});
  parts.insert(parts.end(), options.begin(), options.end());
  std::string text;
  // With the lengths, text that moves from one part to the next changes the key.
  for (const std::string_view part : parts) text += fmt::format("{}:{}", part.size(), part);
  return sha256(text);
}

std::optional<Compilation> load_entry(const std::string& key) {
  const auto folder = cache_folder();
  if (!folder) return std::nullopt;
  const auto entry = read_trusted(path_in(*folder, key, kEntryExtension));
  return entry ? decode(key, *entry) : std::nullopt;
}

void store_entry(const std::string& key, const Compilation& compilation) {
  try {
    replace_file(key, kEntryExtension, encode(key, compilation));
  } catch (const Error& error) {
    warn_once(error.what());
  }
}

Compilation cached(const std::string& key, const std::function<Compilation()>& compile) {
  if (auto entry = load_entry(key)) return *std::move(entry);
  const auto start = std::chrono::steady_clock::now();
  Compilation compilation = compile();
  compilation.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  store_entry(key, compilation);
  return compilation;
}

std::optional<fs::path> cache_folder() {
  if (const auto folder = environment("KACHEL_CACHE_DIR")) return *folder;
  // XDG's specification rules out a relative path, which would load code from whatever folder the process runs in.
  const fs::path caches = environment("XDG_CACHE_HOME").value_or("");
  if (caches.is_absolute()) return caches / "kachel";
  if (const auto home = environment("HOME")) return fs::path(*home) / ".cache" / "kachel";
  return std::nullopt;
}

std::optional<StoredChoice> load_choice(std::string_view subject) {
  const auto folder = cache_folder();
  if (!folder) return std::nullopt;
  const std::string key = sha256(subject);
  const fs::path path = path_in(*folder, key, kChoiceExtension);
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return std::nullopt;
  if (is_default_folder() && (others_can_write(*folder) || others_can_write(path))) {
    warn_once_of_untrusted(path);
    return std::nullopt;
  }
  const std::string bytes = read_trusted(path).value_or("");
  const std::string text = bytes.substr(std::min(bytes.size(), kSha256Digits + 1));
  if (!bytes.starts_with(checksum(key, text) + "\n")) return StoredChoice{path, std::nullopt};
  return StoredChoice{path, text};
}

void store_choice(std::string_view subject, std::string_view text) {
  const std::string key = sha256(subject);
  replace_file(key, kChoiceExtension, fmt::format("{}\n{}", checksum(key, text), text));
}

void check_choices_can_be_stored() {
  const std::string key = sha256("");
  replace_file(key, kUnfinishedExtension, key);
  std::error_code ignored;
  fs::remove(path_in(folder_to_write(), key, kUnfinishedExtension), ignored);
}

CacheUsage cache_usage(Shelf shelf) {
  return for_each_file_on(shelf, [](const fs::path&) {});
}

CacheUsage clear_cache(Shelf shelf) {
  return for_each_file_on(shelf, [](const fs::path& path) {
    std::error_code error;
    fs::remove(path, error);
    if (error) throw Error(fmt::format("cannot remove {}: {}", path.string(), error.message()));
  });
}

}  // namespace kachel::detail
