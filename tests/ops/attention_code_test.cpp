// What the GPUs' compilers make of attention's kernels, and the plans that lead to them.
#include <gmock/gmock.h>

#include <random>

#include "base/parallel.hpp"
#include "ops/attention/plan.hpp"
#include "runtime/hip_compiler.hpp"
#include "runtime/nvrtc.hpp"
#include "support/target.hpp"

namespace kachel::detail::op {
namespace {

/// The plain call and the ones that need the most registers, in each class of rows.
std::vector<AttentionProblem> problems_for(int head_size, int value_size) {
  const AttentionProblem plain{.head_size = head_size, .value_size = value_size};
  AttentionProblem modified = plain;
  modified.has_bias = modified.has_alibi = modified.has_soft_cap = true;
  AttentionProblem unaligned = modified;
  unaligned.aligned = false;
  AttentionProblem in_fp8 = plain;
  in_fp8.cache_type = Type::fp8;
  std::vector<AttentionProblem> problems;
  for (AttentionProblem problem : {plain, modified, unaligned, in_fp8}) {
    for (const RowClass rows : {RowClass::decoding, RowClass::few, RowClass::prefill}) {
      problem.rows = rows;
      problems.push_back(problem);
    }
    problem.mappable = problem.aligned && problem.cache_type == problem.type;
    for (const bool is_large : {false, true}) {
      problem.is_large = is_large;
      problems.push_back(problem);
    }
  }
  return problems;
}

/// These are the passes of the plain call and of the ones that need the most registers.
std::vector<AttentionProblem> training_problems_for(int head_size, int value_size, Arch arch) {
  const AttentionProblem plain{.head_size = head_size, .value_size = value_size};
  AttentionProblem dropping = plain;
  dropping.has_dropout = true;
  AttentionProblem modified = dropping;
  modified.has_bias = modified.has_alibi = modified.has_soft_cap = true;
  AttentionProblem unaligned = modified;
  unaligned.aligned = false;
  std::vector<AttentionProblem> problems;
  for (AttentionProblem problem : {plain, dropping, modified, unaligned}) {
    using enum AttentionPass;
    problem.mappable = problem.aligned && traits_of(arch).warpgroups;
    const bool is_fused = fuses_dk_and_dv(problem, typical_hardware(arch));
    for (const AttentionPass pass : is_fused ? std::vector{forward, dq, dkv} : std::vector{forward, dq, dk, dv}) {
      problem.pass = pass;
      problem.has_bias_gradient = problem.has_bias && (pass == dk || pass == dkv);
      problems.push_back(problem);
    }
  }
  return problems;
}

std::vector<AttentionProblem> all_problems_for(int head_size, int value_size, Arch arch) {
  std::vector<AttentionProblem> problems = problems_for(head_size, value_size);
  std::ranges::copy(training_problems_for(head_size, value_size, arch), std::back_inserter(problems));
  return problems;
}

AttentionConfig planned(const AttentionProblem& problem, Arch arch, std::string_view constraints = "") {
  return best_of<AttentionKernels>(problem, typical_hardware(arch), Constraints<AttentionConfig>(constraints));
}

/// The usual run takes two of the different kernels.
std::vector<AttentionConfig> sample_of_kernels(Arch arch) {
  std::vector<AttentionConfig> configs;
  for (const int size : {64, 128, 256}) {
    for (const AttentionProblem& problem : all_problems_for(size, size, arch)) {
      const AttentionConfig config = planned(problem, arch);
      if (std::ranges::count(configs, key_of(config), key_of<AttentionConfig>) == 0) configs.push_back(config);
    }
  }
  std::ranges::shuffle(configs, std::mt19937(test::test_seed()));
  if (!test::test_all()) configs.resize(2);
  return configs;
}

void expect_good_code(const AttentionConfig& config, Arch arch) {
  const KernelSource source = AttentionKernels::source(config);
  SCOPED_TRACE(source.text);
  if (is_amd(arch)) {
    const KernelResources used = compile_hip(source, arch).resources;
    // With every option at once, the kernel for dk is a few registers short at the widest heads. Its sums take 512
    // bytes.
    const bool has_everything = config.has_bias_gradient && config.has_dropout;
    EXPECT_TRUE(used.spill_bytes == 0 || (has_everything && config.head_size == 256)) << used.spill_bytes;
    // Where clang keeps scalars in the lanes of a vector register, it may reserve this frame, and never touches it.
    EXPECT_LE(used.stack_frame_bytes, has_everything ? 256 : 20);
    return;
  }
  const KernelResources used = compile_cuda(source, arch == Arch::sm90 ? "sm_90a" : "sm_80").resources;
  EXPECT_THAT(used.notes, testing::IsEmpty());
  // The scheduling warp has few registers, and spills some. No tile is as small as this.
  EXPECT_LE(used.stack_frame_bytes, 160);
  // Consumers would wait for ever for registers that the block was never given.
  EXPECT_TRUE(!config.specialised || used.registers == AttentionResources(config, arch).split.registers);
}

class AttentionPtxasAndClang : public testing::TestWithParam<Arch> {};

TEST_P(AttentionPtxasAndClang, SpillNoTileAndSerialiseNothing) {
  const std::vector<AttentionConfig> configs = sample_of_kernels(GetParam());
  try {
    in_parallel(configs.size(), [&](std::size_t i) { expect_good_code(configs[i], GetParam()); });
  } catch (const Unavailable& missing) {
    GTEST_SKIP() << missing.what();
  }
}

INSTANTIATE_TEST_SUITE_P(, AttentionPtxasAndClang, testing::ValuesIn(kAllArchs),
                         [](const auto& info) { return traits_of(info.param).name; });

TEST(AttentionPlanner, HasAKernelForEveryPairOfHeadSizes) {
  for (const Arch arch : kAllArchs) {
    for (int sizes = 0; sizes < 17 * 17; ++sizes) {
      for (const AttentionProblem& problem : all_problems_for(sizes / 17 * 16, sizes % 17 * 16, arch)) {
        EXPECT_GE(planned(problem, arch).value_size, problem.value_size);
      }
    }
  }
}

/// NVIDIA's consumer GPUs run the kernels of sm80 in less shared memory.
TEST(AttentionPlanner, FitsTheSmallestSharedMemory) {
  Hardware small = typical_hardware(Arch::sm80);
  small.shared_bytes_per_block = 99 * 1024;
  small.shared_bytes_per_sm = 100 * 1024;
  for (const AttentionProblem& problem : all_problems_for(256, 256, Arch::sm80)) {
    EXPECT_LE(AttentionResources(best_of<AttentionKernels>(problem, small, {}), Arch::sm80).shared_bytes, 99 * 1024);
  }
}

}  // namespace
}  // namespace kachel::detail::op
