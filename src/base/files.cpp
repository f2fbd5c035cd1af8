#include "base/files.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "base/environment.hpp"
#include "base/file_descriptor.hpp"
#include "kachel/host/types.hpp"

namespace kachel::detail {
namespace {

namespace fs = std::filesystem;

std::error_code last_error() { return {errno, std::generic_category()}; }

constexpr mode_t kFolderMode = 0700;
constexpr mode_t kFileMode = 0644;

std::error_code make_folders(const fs::path& folder) {
  std::error_code error;
  if (folder.empty() || fs::is_directory(folder, error)) return {};
  if (folder.parent_path() != folder) {
    if (const auto above = make_folders(folder.parent_path())) return above;
  }
  // If a file has the name, the next step reports that it is no directory.
  return mkdir(folder.c_str(), kFolderMode) == 0 || errno == EEXIST ? std::error_code() : last_error();
}

std::error_code write_bytes(const fs::path& path, std::string_view bytes) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, kFileMode);
  if (file < 0) return last_error();
  std::error_code error;
  while (!bytes.empty() && !error) {
    const ssize_t count = write(file, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno != EINTR) {
      error = last_error();
    }
  }
  if (close(file) != 0 && !error) error = last_error();
  return error;
}

bool only_this_user_can_write(const struct stat& status) {
  // The group's bits are also the mask of an access control list, so this covers the users that one names.
  return (status.st_uid == geteuid() || status.st_uid == 0) && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

/// Without O_NONBLOCK, a named pipe in the file's place would wait for a writer.
FileDescriptor open_to_read(const fs::path& path, int flags = 0) {
  return FileDescriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | flags));
}

}  // namespace

std::optional<std::string> FileDescriptor::read_all() const {
  struct stat status = {};
  if (fstat(number_, &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  std::string bytes(status.st_size, '\0');
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = pread(number_, bytes.data() + done, bytes.size() - done, static_cast<off_t>(done));
    if (count > 0) {
      done += count;
    } else if (count == 0 || errno != EINTR) {
      return std::nullopt;
    }
  }
  return bytes;
}

std::optional<std::string> read_file(const fs::path& path) { return open_to_read(path).read_all(); }

std::optional<std::string> read_private_file(const fs::path& path) {
  // The check is made on the open file, so that nobody can swap it between the check and the read.
  const FileDescriptor file = open_to_read(path, O_NOFOLLOW);
  struct stat status = {};
  if (fstat(file.number(), &status) != 0 || !only_this_user_can_write(status)) return std::nullopt;
  return file.read_all();
}

bool others_can_write(const fs::path& path) {
  struct stat status = {};
  return stat(path.c_str(), &status) == 0 && !only_this_user_can_write(status);
}

void write_file(const fs::path& path, std::string_view bytes) {
  std::error_code error = make_folders(path.parent_path());
  if (!error) error = write_bytes(path, bytes);
  if (error) throw Error(fmt::format("cannot write to {}: {}", path.parent_path().string(), error.message()));
}

TemporaryFolder::TemporaryFolder() {
  const std::string parent = environment("TMPDIR").value_or("/tmp");
  std::string pattern = fs::absolute(parent) / "kachel-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) {
    throw Error(fmt::format("cannot make a temporary folder in {}: {}. Set TMPDIR to a folder that can be written.",
                            parent, last_error().message()));
  }
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace kachel::detail
