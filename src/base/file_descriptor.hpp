// An open file that closes itself.
#pragma once

#include <unistd.h>

#include <optional>
#include <string>

namespace kachel::detail {

class FileDescriptor {
 public:
  /// Takes what open() returned, which is negative after a failure.
  explicit FileDescriptor(int number) : number_(number) {}
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  ~FileDescriptor() {
    if (is_open()) close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }

  /// All of the file, from its start. Nothing if it is not a regular file that can be read.
  std::optional<std::string> read_all() const;

 private:
  int number_;
};

}  // namespace kachel::detail
