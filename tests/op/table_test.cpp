// What every entry of the table gets from the shared layer: rehearsals, workbenches, verification and tuning.
#include "ops/table.hpp"

#include <gmock/gmock.h>

#include "base/files.hpp"
#include "op/tuner.hpp"
#include "op/verifier.hpp"
#include "support/matrix.hpp"

namespace kachel::detail::op {
namespace {

using testing::HasSubstr;

Array& array_of(const CallRef& call, std::string_view name) { return *std::get<Array*>(call[name]); }

OwnedCall softmax_of(const Extents& shape) {
  const OwnedCall call(find_operator("softmax"));
  array_of(call, "x") = Sampler::array(Type::bf16, shape);
  return call;
}

TEST(Table, EverySampleIsAValidCallOnEveryTarget) {
  for (const Operator* entry : all_operators()) {
    int launching = 0;
    for (std::uint64_t seed = 0; seed < 40; ++seed) {
      SCOPED_TRACE(std::string(entry->name()) + " with seed " + std::to_string(seed));
      const OwnedCall call = OwnedCall::sample(*entry, seed, seed % 4 == 0 ? SampleSize::large : SampleSize::small);
      const Rehearsal rehearsal = rehearse(call, typical_hardware(kAllArchs[seed % std::size(kAllArchs)]), "");
      launching += rehearsal.steps.empty() ? 0 : 1;
      // A call takes any config that it prints.
      if (rehearsal.steps.size() != 1) continue;
      const std::string config = rehearsal.steps[0].plan->config_text();
      EXPECT_NO_THROW({
        const Rehearsal again = rehearse(call, typical_hardware(kAllArchs[seed % std::size(kAllArchs)]), config);
        EXPECT_EQ(again.steps.at(0).source().text, rehearsal.steps[0].source().text);
      });
    }
    EXPECT_GE(launching, 20) << entry->name();
  }
}

TEST(Table, LeadingDimensionsThatDoNotMergeTakeALaunchForEachStepOfTheShorter) {
  const auto place = [](const Parameter& parameter, Array& array) -> std::int64_t {
    if (parameter.name == "x") array.strides = {8 * 64, -64, 1};
    return 0;
  };
  Workbench workbench(*test::test_targets().front(), softmax_of({2, 5, 64}), {.place = place});
  EXPECT_EQ(rehearse(workbench.call(), {}).steps.size(), 2);
  EXPECT_EQ(rehearse(softmax_of({2, 5, 64}), {}).steps.size(), 1);
  const Verifier verifier(workbench.call(), workbench.target());
  workbench.run();
  const Verdict verdict = verifier.verify(workbench.call());
  EXPECT_EQ(verdict.failure, "");
  EXPECT_EQ(verdict.compared, 2 * 5 * 64);
}

TEST(Verifier, FindsAnUnwrittenElementAWrongOneAndAStrayWrite) {
  Workbench workbench(find_target("sim:sm90"), softmax_of({3, 64}));
  const Verifier verifier(workbench.call(), workbench.target());
  EXPECT_THAT(verifier.verify(workbench.call()).failure, HasSubstr("out at (0, 0) is unwritten"));
  workbench.run();
  auto* const out = static_cast<u16*>(array_of(workbench.call(), "out").data);
  out[2 * 64 + 5] += 2;
  EXPECT_THAT(verifier.verify(workbench.call()).failure, HasSubstr("out at (2, 5) is "));
  EXPECT_EQ(workbench.find_stray_write(), std::nullopt);
  out[3 * 64] = 0;
  EXPECT_EQ(workbench.find_stray_write(), "out");
}

/// The planner's choice takes a second, and every other candidate half of one.
void expect_tuning_to_stick(const CallRef& call) {
  Target& target = find_target("sim:sm90");
  Workbench workbench(target, call);
  const auto chosen = [&] {
    const Rehearsal rehearsal = rehearse(workbench.call(), target.hardware(), "");
    return rehearsal.steps.at(0).plan->config_text();
  };
  const std::string planned = chosen();
  const auto time = [&](const std::string& config, Replays) { return config == planned ? 1 : 0.5; };
  const SearchResult result = search(workbench, "", {.kernels = 2, .time = time});
  EXPECT_TRUE(result.wrong.empty());
  const std::string winner = result.winner.value_or(Timed{planned}).config;
  ASSERT_NE(winner, planned);

  const TemporaryFolder folder;
  const test::ScopedVariable cache("KACHEL_CACHE_DIR", folder.path().string());
  store_tuned_config(result.subject, winner);
  EXPECT_EQ(chosen(), winner);
}

TEST(Tuner, TunesARowOperator) { expect_tuning_to_stick(softmax_of({2, 2048})); }

TEST(Tuner, TunesExperts) {
  const OwnedCall call(find_operator("grouped_linear"));
  array_of(call, "x") = Sampler::array(Type::bf16, {12, 256});
  array_of(call, "offsets") = Sampler::array(Type::int32, {4});
  std::get<WeightArgument*>(call["w"])->info = {.format = Format::int4, .n = 48, .k = 256, .experts = 4};
  expect_tuning_to_stick(call);
}

}  // namespace
}  // namespace kachel::detail::op
