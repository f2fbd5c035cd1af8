// Small kernels with a fault that the checker must find, and a switch that mends it.
#pragma once

#include <string>
#include <vector>

#include "sim/harness.hpp"

namespace kachel::detail::test {

/// A kernel for two blocks. It is sound if MENDED is true. Each `@` marks the end of a line that the finding must name.
struct Planted {
  std::string name;
  sim::Finding::Kind kind = sim::Finding::Kind::race;
  std::string body;
  std::string message;  ///< a regular expression
  int threads = 128;
  int cluster = 2;
};

/// `helpers` comes before the kernels, which lie in namespace kachel. See planted.cpp for the macros that all have.
Kernels planted_kernels(const std::string& helpers, const std::vector<Planted>& all);

/// A block has 4096 bytes of shared memory from 0x400. Input and output have 8 rows of 32 words, and a box 4 of them.
Call planted_call(const std::string& name, int option);

/// Under both completions: the finding, with its kind, message and lines, and none once the kernel is mended.
void expect_found(const Kernels& kernels, const Planted& planted, int shared_bytes = 4096);

}  // namespace kachel::detail::test
