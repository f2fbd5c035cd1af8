// The disk cache of compiled kernels and of tuned choices. It takes no lock, so nothing that a process leaves behind
// can stall another: an entry appears by an atomic rename, and one that fails its checksum is not used. In the
// default folder, neither is one that another user could have written.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "runtime/target.hpp"

namespace kachel::detail {

struct Compilation {
  std::string binary;
  std::string log = {};
  double seconds = 0;  ///< what the compiler took when it made the binary
  bool from_cache = false;
};

/// A hash of all that decides what a compiler gives, with those of the embedded headers that the source reaches.
std::string cache_key(const KernelSource& source, std::string_view compiler_version,
                      std::span<const std::string> options);

/// Nothing if there is none, or if it is damaged or not to be trusted.
std::optional<Compilation> load_entry(const std::string& key);

/// If it cannot be stored, that costs one warning a process.
void store_entry(const std::string& key, const Compilation& compilation);

/// The entry for `key`, or else what `compile` returns, timed and stored. What `compile` throws passes through,
/// and nothing is stored.
Compilation cached(const std::string& key, const std::function<Compilation()>& compile);

/// KACHEL_CACHE_DIR, else XDG_CACHE_HOME/kachel, else HOME/.cache/kachel, else nothing. It need not exist yet.
std::optional<std::filesystem::path> cache_folder();

struct StoredChoice {
  std::filesystem::path path;
  std::optional<std::string> text;  ///< nothing if the file is damaged
};

/// The text that was last stored about `subject`, if there is a file for it.
std::optional<StoredChoice> load_choice(std::string_view subject);

/// Throws Error with the reason, and then leaves an older choice as it was.
void store_choice(std::string_view subject, std::string_view text);

/// Throws what store_choice would, so that a search need not run in vain.
void check_choices_can_be_stored();

/// Choices take minutes to make, so they are counted and cleared apart from the kernels.
enum class Shelf : std::uint8_t { kernels, choices };

struct CacheUsage {
  std::int64_t entries = 0;
  std::uintmax_t bytes = 0;  ///< with the unfinished files of processes that were killed
};

CacheUsage cache_usage(Shelf shelf = Shelf::kernels);

/// Removes Kachel's own files and no others, and returns what they were. Throws Error if one cannot be removed.
CacheUsage clear_cache(Shelf shelf = Shelf::kernels);

}  // namespace kachel::detail
