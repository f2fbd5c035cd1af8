// The checker on kernels in the tile layer: registers that wgmma owns, operands' extents, and repeated copies.
#include <gtest/gtest.h>

#include "sim/planted.hpp"

namespace kachel::detail::test {
namespace {

using Kind = sim::Finding::Kind;

constexpr int kSharedBytes = 16384;

// START begins c = p * stage^T, with p in registers.
constexpr const char* kHelpers = R"(
#include "kachel/tile/mma.hpp"
#include "kachel/tile/reduce.hpp"
namespace kachel {
constexpr TiledMma kMma{wgmma(Type::bf16, 16)};
using Stage = SharedView<Type::bf16, swizzled_layout(Type::bf16, {64, 64})>;
using Sums = Tile<Type::fp32, kMma.c()>;
using Operand = Tile<Type::bf16, kMma.a()>;

Stage filled_stage() {
  for (int at = 16 * thread_index(); at < 16384; at += 16 * 128) store<16>(shared_memory() + at, {});
  publish_to_async_units();
  sync_threads(128);
  return Stage(shared_memory());
}

// The operand's life ends before the wait, and the next call's takes its place on the stack.
[[gnu::noinline]] void multiply_by_a_local(Sums& c, const Stage& stage, float value) {
  Operand local;
  local.set(0, value);
  mma<kMma>(c, local, SharedOperand(stage, {}));
}

// Eight threads cover the row, and the others wrap around.
constexpr Distribution kRow = coalesced({1, 32}, 4, 8);
using Row = SharedView<Type::fp32, Layout::strided(1, 32, 32, 1)>;
void copy_row(const Arguments& a, int row) {
  const GlobalView<Type::fp32, Access{.vector_bytes = 16}> input({const_cast<char*>(a.in), 8, 32, 32});
  async_load_tile(make_window<kRow>(Row(shared_memory())), make_window<kRow>(input, {row, 0}));
  commit_async_loads();
}

void wrapped_threads_read_their_own(const Arguments& a) {
  copy_row(a, 0);
  wait_async_loads<0>();
  Tile<Type::fp32, kRow> row;
  load_tile(row, make_window<kRow>(Row(shared_memory())));
  if (thread_index() % 8 == 0) output(a, thread_index() / 8, row.code(0));
}
}
#define START const Stage stage = filled_stage(); Sums c; Operand p; mma<kMma>(c, p, SharedOperand(stage, {}));
#define WAIT if (MENDED) wait_mma<kMma, 0>();
#define FINISH finish_mma<kMma>(c);
)";

Planted use_of_sums(const std::string& name, const std::string& use) {
  return {name, Kind::unfinished, "START @ WAIT " + use + " @ FINISH", "reads or writes a sum before the wait"};
}

// Reading the operand is allowed.
Planted write_of_operand(const std::string& name, const std::string& write) {
  return {name, Kind::unfinished, "START @ Operand other = p; other.set(0, p.get(1)); WAIT " + write + " @ FINISH",
          "writes an operand's registers before the wait"};
}

Planted outside_the_view(const std::string& name, const std::string& product, const std::string& operand) {
  return {name, Kind::misuse, "const Stage stage = filled_stage(); " + product + " @ finish_mma<kWide>(c);",
          "mma reads outside the view of its " + operand};
}

std::vector<Planted> all_planted() {
  const std::string wide = "constexpr TiledMma kWide{wgmma(Type::bf16, 16), {1, 2, 4}}; Tile<Type::fp32, kWide.c()> c;";
  return {
      use_of_sums("Scaled", "c.set(3, c.get(3) * 0.5F);"),
      use_of_sums("Set", "c.set(7, 1);"),
      use_of_sums("Compared", "if (c.get(0) > 0) output(a, 0, 0);"),
      use_of_sums("Code", "c.code(1);"),
      use_of_sums("SetCode", "c.set_code(1, 0);"),
      use_of_sums("Packet", "c.packet<8>(2);"),
      use_of_sums("SetPacket", "c.set_packet<8>(2, {});"),
      use_of_sums("Words", "for (float& sum : c.words) sum += 1;"),
      use_of_sums("Transposed", "transposed(c);"),
      use_of_sums("Converted", "Tile<Type::int8, kMma.c()> codes; convert_tile(codes, c);"),
      use_of_sums("RowMaximum",
                  "Tile<Type::fp32, kMma.c().one_per_row()> top;"
                  "reduce_rows(top, c, [](float x, float y) { return x > y ? x : y; });"),
      use_of_sums(
          "Stored",
          "store_tile(make_window<kMma.c()>(SharedView<Type::fp32, Layout::strided(64, 16, 16)>(SHARED + 8192)), "
          "c);"),
      {"IntegerSums", Kind::unfinished,
       "constexpr TiledMma kInt{wgmma(Type::int8, 8)}; Tile<Type::int32, kInt.c()> c;"
       "const SharedView<Type::int8, swizzled_layout(Type::int8, {64, 128})> codes(filled_stage().start);"
       "mma<kInt>(c, SharedOperand(codes, {}), SharedOperand(codes, {})); @ WAIT c.get(0); @ finish_mma<kInt>(c);",
       "reads or writes a sum"},
      {"CopiedAndUsedLater", Kind::unfinished, "START @ WAIT const Sums copy = c; FINISH copy.get(0); @",
       "takes a value that was read from sums"},
      {"Cleared", Kind::unfinished, "START @ WAIT c = {}; FINISH @", "sum 0 was overwritten"},
      // As in attention, where the softmax of one product runs beside the next.
      {"TheNewerOfTwoProducts", Kind::unfinished,
       "START Sums d;\n mma<kMma>(d, p, SharedOperand(stage, {})); @ wait_mma<kMma, 1>(); (MENDED ? c : d).set(0, 1); @"
       "FINISH",
       "reads or writes a sum"},
      write_of_operand("OperandSet", "p.set(0, 1);"),
      write_of_operand("OperandAssigned", "p = other;"),
      write_of_operand("OperandConverted", "convert_tile(p, Sums{});"),
      write_of_operand("OperandLoaded", "load_tile(p, make_window<kMma.a()>(stage));"),
      {"OperandOfTheNewerProduct", Kind::unfinished,
       "START multiply_by_a_local(c, stage, 1); multiply_by_a_local(c, stage, 2); Operand q;\n"
       "mma<kMma>(c, q, SharedOperand(stage, {})); @ wait_mma<kMma, 1>(); (MENDED ? p : q).set(0, 1); @ FINISH",
       "writes an operand's registers"},
      outside_the_view("RowsOfB",
                       wide + "mma<kWide>(c, SharedOperand(stage, {}), SharedOperand(stage, {MENDED ? 32 : 40, 0}));",
                       "B"),
      outside_the_view(
          "RowsOfA", wide + "mma<kWide>(c, SharedOperand(stage, {MENDED ? 0 : 8, 0}), SharedOperand(stage, {}));", "A"),
      outside_the_view("ColumnsOfB",
                       wide + "mma<kWide>(c, SharedOperand(stage, {}), SharedOperand(stage, {0, MENDED ? 0 : 64}));",
                       "B"),
      {"WrappedThreadsCopyOtherRows", Kind::unfinished,
       "copy_row(a, MENDED ? 0 : thread_index() / 64); @ wait_async_loads<0>();",
       "which a copy_async may still be writing"},
      {"AWrappedCopyOutlivesItsStage", Kind::unfinished,
       "copy_row(a, 0); @ if (MENDED || thread_index() < 8) wait_async_loads<0>(); sync_threads(128);"
       "THREAD(0) share(0, 1); @",
       "which a copy_async may still be writing"},
  };
}

Kernels kernels() {
  Kernels all = planted_kernels(kHelpers, all_planted());
  all.names.emplace_back("wrapped_threads_read_their_own");
  return all;
}

class PlantedInTiles : public testing::TestWithParam<Planted> {};

TEST_P(PlantedInTiles, IsFoundAndGoneWhenMended) { expect_found(kernels(), GetParam(), kSharedBytes); }

INSTANTIATE_TEST_SUITE_P(Each, PlantedInTiles, testing::ValuesIn(all_planted()),
                         [](const auto& instance) { return instance.param.name; });

TEST(TileCheck, ACopyHasLandedForEachThreadThatWrapsAround) {
  const Checking checking(true);
  const Words input = random_words(256);
  const Call call{
      .name = "wrapped_threads_read_their_own", .threads = 64, .shared_bytes = 128, .input = input, .output_words = 8};
  for (const Completion completion : {Completion::early, Completion::late}) {
    EXPECT_EQ(execute(simulator(Arch::sm90, completion), kernels(), call), Words(8, input[0]));
  }
}

}  // namespace
}  // namespace kachel::detail::test
