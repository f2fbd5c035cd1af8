// Finds and opens NVRTC, NVIDIA's run-time compiler.
#pragma once

#include <cstddef>
#include <filesystem>

namespace kachel::detail {

/// Each function that returns an int returns 0 for success.
struct Nvrtc {
  using Program = struct OpaqueProgram*;
  static constexpr int kInvalidOption = 5;

  std::filesystem::path path;
  int major = 0;
  int minor = 0;

  const char* (*error_text)(int result) = nullptr;
  int (*version)(int* major, int* minor) = nullptr;
  int (*create_program)(Program* program, const char* text, const char* name, int header_count,
                        const char* const* header_texts, const char* const* header_names) = nullptr;
  int (*destroy_program)(Program* program) = nullptr;
  int (*compile)(Program program, int option_count, const char* const* options) = nullptr;
  int (*log_size)(Program program, std::size_t* bytes) = nullptr;
  int (*log)(Program program, char* text) = nullptr;
  int (*cubin_size)(Program program, std::size_t* bytes) = nullptr;
  int (*cubin)(Program program, char* bytes) = nullptr;
};

/// The first one found serves for the rest of the process. Until then each call searches, and throws Unavailable.
const Nvrtc& nvrtc();

/// Loads the same library again from a copy of its file, so that it has locks of its own. Number 0 is nvrtc() itself,
/// which also stands in for a copy that cannot be made.
const Nvrtc& nvrtc_instance(int number);

}  // namespace kachel::detail
