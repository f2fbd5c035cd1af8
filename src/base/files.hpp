// Whole files, and temporary folders.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace kachel::detail {

/// Nothing if `path` is not a regular file that can be read.
std::optional<std::string> read_file(const std::filesystem::path& path);

/// Nothing also if it is a symbolic link, or if others_can_write it.
std::optional<std::string> read_private_file(const std::filesystem::path& path);

/// Whether it exists, and belongs to another user than this one or root, or its group or everybody may write to it.
bool others_can_write(const std::filesystem::path& path);

/// Makes the folders above `path` too. Whatever the umask, only this user can enter a new folder or write to a new
/// file. Throws Error with the system's reason, and may leave a part of the file.
void write_file(const std::filesystem::path& path, std::string_view bytes);

/// A new folder under TMPDIR that only this user can enter. It is removed with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  /// Absolute, so that no program takes it for an option.
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace kachel::detail
