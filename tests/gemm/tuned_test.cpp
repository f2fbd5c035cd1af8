// Stored choices: which calls take them, and what happens to one that cannot be trusted.
#include <algorithm>
#include <filesystem>
#include <functional>

#include "base/files.hpp"
#include "ops/gemm/linear.hpp"
#include "runtime/cache.hpp"
#include "support/process.hpp"

namespace kachel::detail {
namespace {

namespace fs = std::filesystem;
using test::stderr_of;
using testing::AllOf;
using testing::HasSubstr;

void store_tuned_config(const Problem& problem, const Hardware& hardware, const Config& config) {
  op::store_tuned_config(op::subject_of<GemmKernels>(problem, hardware), to_string(config));
}

class Tuned : public testing::Test {
 protected:
  std::string chosen(const Problem& problem, const std::string& constraints = "") const {
    return to_string(config_for(problem, hardware_, Constraints(constraints)));
  }
  std::string planned(const Problem& problem, const std::string& constraints = "") const {
    return to_string(plan(as_planned(problem), hardware_, Constraints(constraints)));
  }
  void store(const std::string& constraints = "stages=1") const {
    store_tuned_config(problem_, hardware_, plan(problem_, hardware_, Constraints(constraints)));
  }
  fs::path file() const { return *fs::directory_iterator(folder_.path()); }

  /// Changes the stored text, with a checksum to match.
  void rewrite(std::string_view from, std::string_view to) const {
    std::string text = read_file(file()).value_or("");
    text.erase(0, text.find('\n') + 1);
    const std::string subject = text.substr(0, text.find('\n', text.find("problem ")) + 1);
    store_choice(subject, text.replace(text.find(from), from.size(), to));
  }

  void expect_one_warning(const std::string& reason) const {
    const std::string warning = stderr_of([&] { EXPECT_EQ(chosen(problem_), planned(problem_)); });
    EXPECT_THAT(warning, AllOf(HasSubstr(file().string()), HasSubstr(reason), HasSubstr("kachel tune again")));
    EXPECT_EQ(stderr_of([&] { EXPECT_EQ(chosen(problem_), planned(problem_)); }), "");
  }

  TemporaryFolder folder_;
  test::ScopedVariable cache_{"KACHEL_CACHE_DIR", folder_.path().string()};
  Hardware hardware_ = typical_hardware(Arch::sm90);
  Problem problem_ = contiguous_problem(16, plan_weight(Format::int4, 4096, 4096, {}), Type::bf16, Type::bf16);
};

TEST_F(Tuned, ServesEveryMOfItsPlanAndIsWarmedUp) {
  store();
  const std::string stored = planned(problem_, "stages=1");
  Problem problem = problem_;
  for (problem.m = 1; problem.m < 32; ++problem.m) {
    EXPECT_EQ(chosen(problem), problem.m > 8 && problem.m <= 16 ? stored : planned(problem)) << problem.m;
  }
  const std::string source = gemm_source(config_for(problem_, hardware_, {})).text;
  EXPECT_EQ(std::ranges::count(kernels_for_every_m(problem_, hardware_, {}), source, &KernelSource::text), 1);
}

TEST_F(Tuned, ServesNoOtherProblemOrGpuAndYieldsToConstraints) {
  store();
  const std::vector<std::function<void(Problem&)>> changes{[](Problem& p) { p.n += 16; },
                                                           [](Problem& p) { p.a = Type::fp16; },
                                                           [](Problem& p) { p.traits.zeros = true; },
                                                           [](Problem& p) { p.traits.scale = Type::fp32; },
                                                           [](Problem& p) { p.vector_bytes = 8; },
                                                           [](Problem& p) { p.earliest_scaling = Scaling::late; },
                                                           [](Problem& p) { p.has_workspace = false; }};
  const std::string warnings = stderr_of([&] {
    for (const auto& change : changes) {
      Problem other = problem_;
      change(other);
      EXPECT_EQ(chosen(other), planned(other));
    }
    EXPECT_EQ(chosen(problem_, "pad_k=1"), planned(problem_, "pad_k=1"));
    hardware_.sm_count /= 2;
    EXPECT_EQ(chosen(problem_), planned(problem_));
    hardware_ = typical_hardware(Arch::sm90);
    hardware_.name = "H200";
    EXPECT_EQ(chosen(problem_), planned(problem_));
  });
  EXPECT_EQ(warnings, "");
}

TEST_F(Tuned, DoesNotServeABatchInvariantCall) {
  store();
  const Constraints invariant("batch_invariant=1");
  EXPECT_TRUE(GemmPlan(problem_, hardware_, Constraints("batch_invariant=0")).is_tuned());
  EXPECT_EQ(to_string(config_for(problem_, hardware_, invariant)), to_string(plan(problem_, hardware_, invariant)));
  EXPECT_FALSE(GemmPlan(problem_, hardware_, invariant).is_tuned());
}

TEST_F(Tuned, EveryCandidateComesBackAsItWasStored) {
  const PackOptions blocks{.group_size = 128, .group_rows = 128};
  const Problem fp8 = contiguous_problem(256, plan_weight(Format::fp8, 1536, 2048, blocks), Type::fp8, Type::bf16,
                                         {.x_group_size = 128});
  const Problem plain{.m = 512, .n = 768, .k = 2048, .traits = {.scale_group = 0, .b_k_major = false}, .packed = false};
  for (const Arch arch : kAllArchs) {
    hardware_ = typical_hardware(arch);
    for (const Problem& problem : {problem_, fp8, plain}) {
      for (const Config& config : candidates(problem, hardware_, {})) {
        store_tuned_config(problem, hardware_, config);
        const Config back = config_for(problem, hardware_, {});
        ASSERT_EQ(to_string(back), to_string(config));
        ASSERT_EQ(gemm_source(back).text, gemm_source(config).text);
      }
    }
  }
}

// Users keep these files. Under another name they would be passed over in silence.
TEST_F(Tuned, KeepsItsFileName) {
  hardware_.name = "GPU";
  store();
  EXPECT_TRUE(load_choice("gpu GPU, sm90, 132 SMs\nproblem m=16 n=4096 k=4096 a=bf16 b=int4 c=bf16\n"));
  problem_.earliest_scaling = Scaling::fine;
  problem_.traits.scale = Type::fp16;
  problem_.traits.activation = Activation::gelu;
  store();
  EXPECT_TRUE(
      load_choice("gpu GPU, sm90, 132 SMs\nproblem m=16 n=4096 k=4096 a=bf16 b=int4 c=bf16 earliest_scaling=1 "
                  "scale=fp16 activation=gelu\n"));
}

TEST_F(Tuned, ADamagedFileIsIgnored) {
  test::in_new_process([&] {
    store();
    const std::string whole = read_file(file()).value_or("");
    std::string flipped = whole;
    flipped.at(flipped.find("stages=1") + 7) = '2';
    write_file(file(), flipped);
    expect_one_warning("damaged");
    for (std::size_t size = 0; size < whole.size(); size += 13) {
      write_file(file(), whole.substr(0, size));
      EXPECT_EQ(chosen(problem_), planned(problem_));
    }
    store();
    EXPECT_EQ(chosen(problem_), planned(problem_, "stages=1"));
  });
}

TEST_F(Tuned, AChoiceOfAnEarlierReleaseServesWhileItsConfigFits) {
  store();
  rewrite("config ", "kernels 0123\nconfig unstable.take_turns=0,unstable.hints=none,");
  rewrite(",unstable.ping_pong=0", "");
  EXPECT_EQ(stderr_of([&] { EXPECT_EQ(chosen(problem_), planned(problem_, "stages=1")); }), "");
}

TEST_F(Tuned, AConfigThatDoesNotFitIsIgnored) {
  test::in_new_process([&] {
    // The first would run at M=16, and write past the end at M=9.
    for (const char* wrong : {"pad_m=0", "pad_m=2", "padding=1", "pad_m=1,stages=99"}) {
      store("tile.m=16,stages=1");
      rewrite("pad_m=1", wrong);
      if (wrong == std::string_view("pad_m=0")) expect_one_warning("does not fit");
      EXPECT_EQ(chosen(problem_), planned(problem_)) << wrong;
    }
  });
}

TEST_F(Tuned, OutlastsTheKernelsAndHasAClearingOfItsOwn) {
  store();
  check_choices_can_be_stored();
  EXPECT_EQ(clear_cache().bytes, 0);
  EXPECT_EQ(cache_usage(Shelf::choices).entries, 1);
  EXPECT_EQ(clear_cache(Shelf::choices).entries, 1);
  EXPECT_TRUE(fs::is_empty(folder_.path()));
}

}  // namespace
}  // namespace kachel::detail
