// kachel layout: each expression goes to the command as text and to the compiler as code, and both must agree.
#include <fmt/format.h>

#include <random>

#include "cli/command.hpp"
#include "kachel/gemm/packing.hpp"

namespace kachel::detail::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class LayoutCommand : public CommandTest {
 protected:
  /// `position_of` gives a negative number for padding.
  void expect_positions(const std::vector<std::string>& words, Coord shape,
                        const std::function<int(Coord)>& position_of) {
    std::string expected = "[";
    for (int row = 0; row < shape.row; ++row) {
      for (int col = 0; col < shape.col; ++col) {
        const int position = position_of({row, col});
        expected += (col > 0 ? "," : row > 0 ? "],[" : "[") + (position < 0 ? "null" : std::to_string(position));
      }
    }
    EXPECT_EQ(succeed("layout --json", words).at("/positions"), expected + "]]") << words.front();
  }

  /// The other way round than the command goes: from each index to its place.
  void expect_places(const std::vector<std::string>& words, Coord shape, int count,
                     const std::function<Coord(int)>& place) {
    std::vector<int> first(shape.row * shape.col, -1);
    for (int index = count - 1; index >= 0; --index) first.at(place(index).row * shape.col + place(index).col) = index;
    expect_positions(words, shape, [&](Coord where) { return first[where.row * shape.col + where.col]; });
  }

  void expect_distribution(const char* text, const Distribution& d) {
    expect_places({text}, d.shape(), d.threads() * d.elements(), [&](int index) {
      return d.thread.place(index / d.elements()) + d.element.place(index % d.elements());
    });
  }

  template <Layout L>
  void expect_layout(const char* text) {
    expect_positions({text}, {L.dims[0].extent, L.dims[1].extent}, [](Coord where) {
      const Index lowered = lower<L>({{where.row, where.col}});
      return lowered.valid ? lowered.at[0] : -1;
    });
  }
};

#define EXPECT_DISTRIBUTION(...) expect_distribution(#__VA_ARGS__, __VA_ARGS__)
#define EXPECT_LAYOUT(...) expect_layout<__VA_ARGS__>(#__VA_ARGS__)

TEST_F(LayoutCommand, DistributionsAreTheCompilers) {
  EXPECT_DISTRIBUTION(Distribution{});
  EXPECT_DISTRIBUTION(Distribution{}.repeat(Axis::col, 3).spread(Axis::row, 5).replicate(2).spread(Axis::col, 2));
  EXPECT_DISTRIBUTION(kachel::coalesced(Coord{16, 2 * 32}, 8, 64).transposed());
  EXPECT_DISTRIBUTION(mma_sync(Type::fp8, Type::bf8).b());
  EXPECT_DISTRIBUTION(wgmma(Type::bf16, 48).c().one_per_row());
  EXPECT_DISTRIBUTION(wgmma(Type::fp8, Type::bf8, 16).a());
  EXPECT_DISTRIBUTION(scalar_fma().a());
  EXPECT_DISTRIBUTION(interleaved(TiledMma{mma_sync(Type::fp16), {1, 1, 4}}.a()));
  EXPECT_DISTRIBUTION(TiledMma{mma_sync(Type::int8), {2, 3, 1}, 2, 3}.b());
  EXPECT_DISTRIBUTION(TiledMma{.instruction = mma_sync(Type::bf16), .groups_n = 2}.c());
}

TEST_F(LayoutCommand, LayoutsAreTheCompilers) {
  EXPECT_LAYOUT(swizzled_layout(Type::bf16, {16, 128}));
  EXPECT_LAYOUT(swizzled_layout(Type::fp32, {32, 8}, Axis::row));
  EXPECT_LAYOUT(Layout::strided(4, 6, 1, 5).pad(1, 1, 2).slice(0, 1, 2));
  EXPECT_LAYOUT(Layout::linear(64).swizzle(0, 2, 1, 3).embed(0, 3, 8, 16, 1).replicate(1, 2).merge(0));
  EXPECT_LAYOUT(Layout::linear(48).unmerge(0, 4).unmerge(0, 3).swap(0, 2).merge(1));
}

TEST_F(LayoutCommand, PackedOrdersAreTheLibrarys) {
  for (const Type type : {Type::bf16, Type::fp8, Type::int4}) {
    const Distribution unit = Packing{.codes = type}.form(Part::codes).unit;
    const Digits order = storage_order(unit);
    expect_places({"--packed", name_of(type)}, unit.shape(), order.size(),
                  [&](int index) { return order.place(index); });
  }
  expect_positions({"Distribution{}.replicate(2).spread(row, 2).spread(col, 2)", "--unit"}, {2, 2},
                   [](Coord where) { return where.row + 2 * where.col; });
}

TEST_F(LayoutCommand, TheTextShowsThreadsAndBanks) {
  EXPECT_EQ(succeed("layout --title Runs coalesced({2,8},4,2)").out, R"(Runs
thread:elements, of 2 threads with 8 each

       0      4
0  0:0-3  1:0-3
1  0:4-7  1:4-7
)");
  EXPECT_EQ(succeed("layout --title Rows --type fp32 strided(2,4,36).pad(1,0,4)").out, R"(Rows
128-byte line:banks, of 160 bytes of fp32

       0      4
0  0:0-3      -
1  1:4-7      -
)");
}

TEST_F(LayoutCommand, ATitleStaysText) {
  const std::string title = "</text><b a=\"{}\">&\x1b[2J\xc2\x9b\xff\xef\xbf\xbf\nß";
  succeed("layout Distribution{} --title", {title, "--svg", scratch("a.svg")});
  EXPECT_THAT(
      read_file(scratch("a.svg")).value_or(""),
      AllOf(HasSubstr(">&lt;/text&gt;&lt;b a=\"{}\"&gt;&amp; [2J \xef\xbf\xbd  ß</text>"), HasSubstr(">0:0</text>")));
  EXPECT_THAT(succeed("layout Distribution{} --title", {title}).out,
              AllOf(HasSubstr("</text><b"), Not(HasSubstr("\x1b"))));
}

TEST_F(LayoutCommand, ABadCallNamesThePartAndTheFix) {
  const std::vector<std::pair<const char*, std::vector<std::string>>> refusals = {
      {"", {"an expression or --packed"}},
      {"--packed int3", {"int3", "int4"}},
      {"--packed int4 --unit", {"Leave out"}},
      {"strided(2,2,2) --type float", {"float", "fp32"}},
      {"Distribution{} --type fp32", {"add --unit"}},
      {"coalesced({3,8},8,32) --unit", {"3 x 8", "powers of two"}},
      {"Distribution{} --svg /dev/null/a.svg", {"/dev/null/a.svg", "cannot be written"}},
      {"coalesced({8,8},8", {"ends", "a comma or )"}},
      {"Distribution{};exit()", {"';exit()'"}},
      {"coalesce({8,8},8,32)", {"'coalesce({8,8},8,32)'", "coalesced,"}},
      {"coalesced({8,8},8)", {"coalesced(shape, run, threads)"}},
      {"coalesced({8,8},3,32)", {"must divide"}},
      {"coalesced({8,8},0,32)", {"'0'", "from 1 to"}},
      {"coalesced({512,512},8,32)", {"too large"}},
      {"linear(4096*4096)", {"from 0 to 32768"}},
      {"linear(64)", {"2 dimensions, not 1"}},
      {"linear(60).unmerge(0,8)", {"'unmerge(0,8)'", "60"}},
      {"linear(64).swizzle(0,3,3,2)", {"shift >= bits"}},
      {"strided(2,2,2).pad(2,1,1)", {"'2'", "from 0 to 1"}},
      {"swizzled_layout(bf16,{8,32})", {"multiple of 64"}},
      {"mma_sync(int4).a()", {"must both be"}},
      {"mma_sync(bf16)", {"add .a()"}},
      {"wgmma(bf16,64).b()", {"shared memory"}},
      {"TiledMma{.groups_m=2}.a()", {"give instruction"}},
  };
  for (const auto& [words, parts] : refusals) expect_refusal(fmt::format("layout {}", words), parts);
}

TEST_F(LayoutCommand, RandomTransformsAreRefusedOrStayInsideTheMemory) {
  const std::vector<std::pair<const char*, int>> transforms = {{"unmerge", 1},   {"embed", 4},  {"merge", 0},
                                                               {"swap", 1},      {"slice", 2},  {"pad", 2},
                                                               {"replicate", 1}, {"swizzle", 3}};
  const std::vector<int> numbers = {0, 1, 1, 2, 2, 3, 4, 32768};
  std::minstd_rand random(6);
  int drawn = 0;
  for (int trial = 0; trial < 150; ++trial) {
    std::string text = "strided(8,16,16)";
    for (int step = 0; step < 2; ++step) {
      const auto [name, count] = transforms[random() % transforms.size()];
      text += fmt::format(".{}({}", name, random() % 2);
      for (int i = 0; i < count; ++i) text += fmt::format(",{}", numbers[random() % numbers.size()]);
      text += ")";
    }
    const Outcome outcome = run("layout --json", {text});
    ASSERT_THAT(outcome.exit_code, testing::AnyOf(0, 2)) << text;
    if (outcome.exit_code != 0) continue;
    ++drawn;
    const std::string last =
        outcome.at(fmt::format("/positions/{}/{}", outcome.number("/rows") - 1, outcome.number("/cols") - 1));
    EXPECT_TRUE(last == "null" || (std::stoi(last) >= 0 && std::stoi(last) < 8 * 16)) << text;
  }
  EXPECT_GE(drawn, 10);
}

}  // namespace
}  // namespace kachel::detail::test
