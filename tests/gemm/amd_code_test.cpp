// What clang makes of the planner's kernels for AMD, read from their disassembly. The simulator runs the source, so
// only this can show that the compiler has kept the loads which a wait counts.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <sstream>

#include "base/files.hpp"
#include "base/parallel.hpp"
#include "base/process.hpp"
#include "kachel/gemm/operand.hpp"
#include "planned_kernels.hpp"
#include "runtime/hip_compiler.hpp"

namespace kachel::detail {
namespace {

struct Line {
  std::int64_t address = 0;
  std::string text;

  bool has(std::string_view part) const { return text.find(part) != std::string::npos; }
  bool multiplies() const { return has("mfma") || has("wmma") || has("mmac"); }
  bool loads_to_shared() const { return has("buffer_load") && has(" lds"); }
  int number_after(std::string_view word) const { return std::stoi(text.substr(text.find(word) + word.size())); }
};

using Code = std::vector<Line>;

std::optional<std::string> find_disassembler() {
  const auto beside = std::filesystem::canonical(find_hip_compiler().command.front()).parent_path() / "llvm-objdump";
  return find_program(beside);
}

/// Its lines read as "  text  // address: bits".
Code disassembled(const std::string& binary) {
  const TemporaryFolder folder;
  write_file(folder.path() / "kernel", binary);
  std::istringstream listing(run_process({find_disassembler().value_or(""), "-d", folder.path() / "kernel"}).output);
  Code code;
  for (std::string line; std::getline(listing, line);) {
    const std::size_t comment = line.find("// ");
    if (comment == std::string::npos) continue;
    code.push_back({std::stoll(line.substr(comment + 3), nullptr, 16), line.substr(0, comment)});
  }
  return code;
}

/// The shortest stretch that a branch repeats, and that multiplies.
Code main_loop_of(const Code& code) {
  Code shortest;
  for (auto branch = code.begin(); branch != code.end(); ++branch) {
    if (!branch->has("branch")) continue;
    const auto words = static_cast<std::int16_t>(std::stoi(branch->text.substr(branch->text.find(' '))));
    const auto start =
        std::ranges::find(code.begin(), branch, branch->address + 4 + std::int64_t{4} * words, &Line::address);
    const Code loop(start, branch);
    const bool is_straight = std::ranges::none_of(loop, [](const Line& line) { return line.has("s_branch"); });
    if (!is_straight || std::ranges::none_of(loop, &Line::multiplies)) continue;
    if (shortest.empty() || loop.size() < shortest.size()) shortest = loop;
  }
  return shortest;
}

/// Runs the load counter through the loop a few times. Returns the most loads to shared memory that a barrier finds
/// unfinished. Loads from a plain address are left out, as a wave may skip them.
std::int64_t most_copies_across_a_barrier(const Code& loop) {
  std::deque<bool> in_flight;
  std::int64_t most = 0;
  for (int round = 0; round < 8; ++round) {
    for (const Line& line : loop) {
      if (line.has("buffer_load")) in_flight.push_back(line.loads_to_shared());
      while (line.has("vmcnt(") && std::ssize(in_flight) > line.number_after("vmcnt(")) in_flight.pop_front();
      if (line.has("s_barrier")) most = std::max(most, std::ranges::count(in_flight, true));
    }
  }
  return most;
}

std::string matrix_instruction_of(const Config& c) {
  const WaveMmaForm form = hardware_form(c.arch, instruction_of(c));
  const char* family = is_gfx9(c.arch) ? (form.sparse ? "smfmac" : "mfma") : (form.sparse ? "swmmac" : "wmma");
  return fmt::format("v_{0}_{1}_{2}x{2}x{3}_", family, form.a == Type::int8 ? "i32" : "f32", form.side, form.k);
}

std::vector<std::string> instructions_of(const Config& c) {
  std::vector<std::string> wanted;
  if (!is_scalar(c)) wanted.push_back(matrix_instruction_of(c));
  // A tail stores to arrays of its own, whose strides need not fit a buffer.
  if (c.unstable.buffers) wanted.emplace_back(c.traits.tail == Tail::none ? "buffer_store" : "buffer_load");
  for (const Side side : {Side::a, Side::b}) {
    const Operand operand = operand_of(c, side);
    const int bits = bits_of(operand.type);
    if (operand.contiguous == Axis::col || c.arch == Arch::gfx942 || bits == 32) continue;
    if (c.stages == 1 && c.vector_bytes < 16) continue;  // the last resort, whose tile is too small for those loads
    if (c.arch == Arch::gfx950) wanted.push_back(fmt::format("ds_read_b64_tr_b{}", bits));
    if (c.arch == Arch::gfx1201 && c.vector_bytes == 16) wanted.push_back(fmt::format("global_load_tr_b{}", 8 * bits));
  }
  return wanted;
}

void expect_overlapping_loads(const Config& c, const Code& code) {
  const Code loop = main_loop_of(code);
  const std::int64_t steps = std::ranges::count_if(loop, [](const Line& line) { return line.has("s_barrier"); });
  ASSERT_EQ(steps, register_stages(c));
  const char* copy = c.arch == Arch::gfx950 && c.vector_bytes == 16 ? "buffer_load_dwordx4 " : "buffer_load_dword ";
  const std::int64_t copies =
      std::ranges::count_if(loop, [&](const Line& line) { return line.loads_to_shared() && line.has(copy); });
  EXPECT_GT(copies, 0);
  EXPECT_TRUE(std::ranges::none_of(loop, [](const Line& line) { return line.has("vmcnt(0)"); }));
  EXPECT_LE(most_copies_across_a_barrier(loop), (c.stages - 2) * copies / steps);
}

void expect_good_code(const Config& config) {
  SCOPED_TRACE(describe(config));
  const CompiledKernel kernel = compile_hip(gemm_source(config), config.arch);
  EXPECT_EQ(kernel.resources.spill_bytes, 0);
  EXPECT_EQ(kernel.resources.stack_frame_bytes, 0);
  const Code code = disassembled(kernel.binary);
  for (const std::string& instruction : instructions_of(oriented(config))) {
    EXPECT_TRUE(std::ranges::any_of(code, [&](const Line& line) { return line.has(instruction); })) << instruction;
  }
  if (config.async) expect_overlapping_loads(oriented(config), code);
}

class AmdCodeTest : public testing::TestWithParam<Arch> {
 protected:
  void SetUp() override {
    try {
      if (!find_disassembler()) GTEST_SKIP() << "there is no llvm-objdump beside clang";
    } catch (const Unavailable& reason) {
      GTEST_SKIP() << reason.what();
    }
  }

  static Hardware hardware() { return typical_hardware(GetParam()); }

  static void expect_all_good(const std::vector<Config>& configs) {
    ASSERT_FALSE(configs.empty());
    in_parallel(configs.size(), [&](std::size_t i) { expect_good_code(configs[i]); });
  }
};

TEST_P(AmdCodeTest, UsualLayers) {
  const std::vector<Config> configs = planned_for(usual_layers(), hardware());
  EXPECT_EQ(std::ranges::any_of(configs, &Config::async), is_gfx9(GetParam()));
  expect_all_good(sample_of(configs, 4));
}

TEST_P(AmdCodeTest, OtherTypesAndAlignments) { expect_all_good(sample_of(planned_for(other_layers(), hardware()), 2)); }

TEST_P(AmdCodeTest, OtherFormats) { expect_all_good(sample_of(planned_for(layers_of_all_formats(), hardware()), 4)); }

TEST_P(AmdCodeTest, Matmul) { expect_all_good(sample_of(planned_for_matmul(hardware()), 4)); }

TEST_P(AmdCodeTest, LastResorts) { expect_all_good(sample_of(planned_as_last_resort(hardware()), 2)); }

TEST_P(AmdCodeTest, OperandsAcrossKAndSparseWeights) {
  std::vector<Config> configs;
  for (const Type type : {Type::fp16, Type::fp8}) {
    const Problem across{
        .m = 512, .n = 512, .k = 512, .a = type, .b = type, .traits = {.a_k_major = false}, .packed = false};
    configs.push_back(plan(across, hardware(), {}));
  }
  const WeightPlan sparse = plan_weight(Format::bf16, 4096, 4096, {.sparse = true});
  configs.push_back(plan(contiguous_problem(64, sparse, Type::bf16, Type::bf16), hardware(), {}));
  expect_all_good(configs);
}

// On gfx1201 a block's waves may run on two compute units, each with a cache of its own.
TEST_P(AmdCodeTest, OnlySyncThreadsOrdersGlobalMemory) {
  for (const std::string_view barrier : {"sync_threads", "sync_shared"}) {
    const KernelSource source{"swap", fmt::format(R"(#include "kachel/tile/sync.hpp"
struct Swap {{
  struct Arguments {{ int* data; }};
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 1;
  static KACHEL_DEVICE void run(const Arguments& arguments) {{
    const int thread = kachel::thread_index();
    arguments.data[thread] = thread;
    kachel::{}(kThreads);
    arguments.data[kThreads + thread] = arguments.data[thread ^ 64];
  }}
}};
KACHEL_EXPORT_KERNEL(swap, Swap)
)",
                                                  barrier)};
    const Code code = disassembled(compile_hip(source, GetParam()).binary);
    const auto has = [&](const char* part) {
      return std::ranges::any_of(code, [&](const Line& line) { return line.has(part); });
    };
    EXPECT_TRUE(has("s_barrier"));
    EXPECT_EQ(has("storecnt") && has("global_inv"), GetParam() == Arch::gfx1201 && barrier == "sync_threads")
        << barrier;
  }
}

INSTANTIATE_TEST_SUITE_P(, AmdCodeTest, testing::Values(Arch::gfx942, Arch::gfx950, Arch::gfx1201),
                         [](const auto& info) { return traits_of(info.param).name; });

TEST(AmdCode, TheCounterModelSeesAWaitThatIsTooWeak) {
  const auto loop = [](int count) {
    return Code{{0, fmt::format("s_waitcnt vmcnt({})", count)},
                {0, "s_barrier"},
                {0, "buffer_load_dword v0 lds"},
                {0, "buffer_load_dwordx4 v[4:7]"}};
  };
  EXPECT_EQ(most_copies_across_a_barrier(loop(3)), 1);
  EXPECT_EQ(most_copies_across_a_barrier(loop(4)), 2);
}

}  // namespace
}  // namespace kachel::detail
