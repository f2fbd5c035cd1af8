// Checks that wrong uses of the tile layer fail to compile, and that the error names the cause.
#pragma once

#include <fmt/format.h>

#include "runtime/host_compiler.hpp"
#include "runtime/nvrtc.hpp"
#include "tile/harness.hpp"

namespace kachel::detail::test {

struct Misuse {
  std::string statements;
  std::string cause;  ///< a part of the error, which no other misuse of the same list has
};

/// All in one source, since compilers go on after an error.
inline KernelSource source_of(const std::vector<Misuse>& misuses) {
  Kernels kernels{R"(
constexpr Distribution kRuns = coalesced({16, 16}, 8, 32);
constexpr TiledMma kWarp{mma_sync(Type::bf16)};

template <Type T, Distribution D>
KACHEL_DEVICE auto window() {
  return make_window<D>(GlobalView<T>(StridedArray{}));
}
)",
                  {}};
  for (const Misuse& misuse : misuses) {
    kernels.functions.push_back(fmt::format("misuse_{}", kernels.functions.size()));
    kernels.text += fmt::format("KACHEL_DEVICE void {}(const Arguments& a) {{\n{}\n}}\n", kernels.functions.back(),
                                misuse.statements);
  }
  return kernels.source();
}

inline void expect_errors(const std::vector<Misuse>& misuses, const std::function<void()>& compile) {
  std::string log = "it compiled";
  try {
    compile();
  } catch (const Unavailable& missing) {
    GTEST_SKIP() << missing.what();
  } catch (const Error& error) {
    log = error.what();
  }
  for (const Misuse& misuse : misuses) {
    EXPECT_TRUE(log.find(misuse.cause) != std::string::npos)
        << misuse.statements << "\nno error says: " << misuse.cause;
  }
  if (testing::Test::HasFailure()) fmt::print("{}\n", log);
}

inline void expect_refused_by_host_compiler(const std::vector<Misuse>& misuses) {
  expect_errors(misuses, [&] { compile_for_simulator(source_of(misuses), Arch::sm90); });
}

inline void expect_refused_by_nvrtc(const std::vector<Misuse>& misuses) {
  expect_errors(misuses, [&] { compile_cuda(source_of(misuses), "sm_90a"); });
}

}  // namespace kachel::detail::test
