// The kernels of these operators' sample calls neither spill nor have a stack, on any target.
#include <gtest/gtest.h>

#include "base/parallel.hpp"
#include "op/call.hpp"
#include "ops/table.hpp"
#include "runtime/hip_compiler.hpp"
#include "runtime/nvrtc.hpp"
#include "support/target.hpp"

namespace kachel::detail::test {
namespace {

void expect_no_spills(std::string_view name, Arch arch, int samples) {
  std::vector<op::Rehearsal> calls;
  op::Rehearsal all;
  for (int i = 0; i < samples; ++i) {
    const auto size = i % 2 == 0 ? op::SampleSize::large : op::SampleSize::small;
    const op::OwnedCall call = op::OwnedCall::sample(op::find_operator(name), test_seed() + i, size);
    std::ranges::copy(calls.emplace_back(op::rehearse(call, typical_hardware(arch), "")).steps,
                      std::back_inserter(all.steps));
  }
  const std::vector<KernelSource> sources = all.kernels();
  const char* nvidia = arch == Arch::sm90 ? "sm_90a" : "sm_80";
  in_parallel(sources.size(), [&](std::size_t i) {
    // The planner says so itself where no design fits the registers.
    if (sources[i].text.find("may_spill = true") != std::string::npos) return;
    const KernelResources used =
        is_amd(arch) ? compile_hip(sources[i], arch).resources : compile_cuda(sources[i], nvidia).resources;
    EXPECT_EQ(used.spill_bytes + used.stack_frame_bytes, 0) << traits_of(arch).name << ": " << sources[i].text;
  });
}

/// Unless all are asked for, each operator has one sample on one target.
TEST(Samples, DoNotSpill) {
  std::size_t turn = test_seed();
  try {
    for (const char* name :
         {"rope", "append_kv", "merge_attention", "moe_sort", "topk_softmax", "topk", "quantize", "reduce", "pool",
          "im2col", "einsum", "moe", "conv", "conv_backward_input", "conv_backward_weight"}) {
      const Arch chosen = kAllArchs[turn++ % std::size(kAllArchs)];
      for (const Arch arch : kAllArchs) expect_no_spills(name, arch, test_all() ? 12 : arch == chosen ? 1 : 0);
    }
  } catch (const Unavailable& missing) {
    GTEST_SKIP() << missing.what();
  }
}

}  // namespace
}  // namespace kachel::detail::test
