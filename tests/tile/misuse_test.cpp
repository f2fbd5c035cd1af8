#include "tile/misuse.hpp"

#include <map>

#include "runtime/hip_compiler.hpp"

namespace kachel::detail::test {
namespace {

// clang stops after 20 errors, so each list stays below that.
const std::vector<Misuse> kWrongTiles = {
    {"Tile<Type::fp16, kRuns> t; load_tile(t, window<Type::bf16, kRuns>());", "use load_and_convert_tile"},
    {"store_tile(window<Type::bf16, kRuns>(), Tile<Type::fp16, kRuns>{});", "use convert_and_store_tile"},
    {"Tile<Type::bf16, kFragment> t; load_tile(t, window<Type::bf16, kRuns>());",
     "load_tile needs a tile and a window of the same distribution"},
    {"store_tile(window<Type::bf16, kRuns>(), Tile<Type::bf16, kFragment>{});",
     "store_tile needs a tile and a window of the same distribution"},
    {"Tile<Type::int4, kRuns> t; load_tile(t, window<Type::int4, kRuns>());", "a 4-bit tile needs at least two"},
    {"Tile<Type::bf16, kRuns> t; convert_tile(t, Tile<Type::fp32, kFragment>{});",
     "convert_tile needs two tiles of the same distribution"},
    {"Tile<Type::bf16, kFragment> t; dequantize_tile(t, Tile<Type::int4, kFragment>{});", "interleaved 4-bit codes"},
    {"part_of<kRuns>(Tile<Type::bf16, kFragment>{}, {});", "part_of needs a part that the tile repeats"},
    {"PackedView<Type::bf16, kFragment>::run<Distribution{}.repeat(Axis::col, 3).spread(Axis::col, 4)>();",
     "threads and elements must come in powers of two"},
    {"Tile<Type::fp32, kRuns> t; reduce_rows(t, t, [](float x, float) { return x; });",
     "reduce_rows needs a result in the distribution one_per_row()"},
};

const std::vector<Misuse> kWrongOperands = {
    {"Tile<Type::fp32, kWarp.c()> c; mma<kWarp>(c, Tile<Type::bf16, kRuns>{}, Tile<Type::bf16, kWarp.b()>{});",
     "mma needs an A tile in the distribution"},
    {"Tile<Type::fp32, kWarp.c()> c; mma<kWarp>(c, Tile<Type::bf16, kWarp.a()>{}, Tile<Type::bf16, kRuns>{});",
     "mma needs a B tile in the distribution"},
    {"Tile<Type::fp32, kRuns> c; mma<kWarp>(c, Tile<Type::bf16, kWarp.a()>{}, Tile<Type::bf16, kWarp.b()>{});",
     "mma needs a C tile in the distribution"},
    {"Tile<Type::fp32, kWarp.c()> c; mma<kWarp>(c, Tile<Type::fp16, kWarp.a()>{}, Tile<Type::bf16, kWarp.b()>{});",
     "mma needs operands of the instruction's type"},
    {"const SharedView<Type::bf16, Layout::strided(8, 64, 64)> s({}); async_store_tile(a.out_map, {}, s);",
     "need a view in swizzled_layout()"},
    {"const SharedView<Type::bf16, Layout::strided(16, 16, 16)> s({});"
     "async_load_tile(make_window<kRuns>(s), window<Type::bf16, kRuns>());",
     "async_load_tile needs runs of 4 bytes or more"},
    {"const SharedView<Type::bf16, Layout::strided(16, 16, 16)> s({});"
     "async_load_tile(make_window<kRuns>(s), window<Type::fp32, kRuns>());",
     "async_load_tile cannot convert"},
    {"const SharedView<Type::bf16, Layout::strided(16, 16, 16)> s({});"
     "async_load_tile(make_window<kRuns>(s), window<Type::bf16, kFragment>());",
     "async_load_tile needs two windows of the same distribution"},
    {"const SharedView<Type::bf16, Layout::linear(8).unmerge(0, 2).unmerge(0, 2)> s({});",
     "a layout of two dimensions"},
};

const std::vector<Misuse> kBadLayouts = {
    {"constexpr Layout kBad = Layout::linear(60).unmerge(0, 8);", "an inner extent that divides"},
    {"constexpr Layout kBad = Layout::linear(60).embed(0, 8, 8, 8, 1);", "reaches past the end"},
    {"constexpr Layout kBad = Layout::linear(60).merge(0);", "merge needs a dimension after this one"},
    {"constexpr Layout kBad = Layout::linear(60).slice(0, 32, 32);", "slice reaches outside"},
    {"constexpr Layout kBad = Layout::linear(60).swizzle(0, 3, 3, 3);", "swizzle needs shift >= bits"},
    {"constexpr Layout kBad = Layout::linear(60).pad(1, 2, 2);", "no such dimension"},
    {"constexpr Layout kBad = Layout::strided(2, 2, 2).replicate(0, 2).replicate(0, 2).replicate(0, 2);",
     "at most 4 dimensions"},
};

TEST(Misuse, TheHostCompilerNamesTheCause) {
  for (const auto& misuses : {kWrongTiles, kWrongOperands, kBadLayouts}) expect_refused_by_host_compiler(misuses);
}

TEST(Misuse, NvrtcNamesTheCause) {
  for (const auto& misuses : {kWrongTiles, kWrongOperands, kBadLayouts}) expect_refused_by_nvrtc(misuses);
}

const std::map<Arch, std::vector<Misuse>> kWrongOnAmd = {
    {Arch::gfx942,
     {{"constexpr TiledMma kM{mfma(Type::fp8, Type::fp8)}; Tile<Type::fp32, kM.c()> c;"
       "mma<kM>(c, Tile<Type::fp8, kM.a()>{}, Tile<Type::fp8, kM.b()>{});",
       "gfx942 multiplies FNUZ 8-bit floats"},
      {"const SharedView<Type::bf16, Layout::strided(16, 16, 16)> s({});"
       "const GlobalView<Type::bf16, Access{.vector_bytes = 16, .buffered = true}> g(a.in);"
       "async_load_tile(make_window<kRuns>(s), make_window<kRuns>(g));",
       "runs of 4 bytes on gfx942"}}},
    {Arch::gfx1201,
     {{"Tile<Type::int4, kRuns.transposed()> t;"
       "load_tile_transpose(t, make_window<kRuns>(GlobalView<Type::int4, kVectors>(a.in)));",
       "no packed 4-bit type"},
      {"constexpr TiledMma kM{mfma(Type::bf16, Type::bf16)}; Tile<Type::fp32, kM.c()> c;"
       "mma<kM>(c, Tile<Type::bf16, kM.a()>{}, Tile<Type::bf16, kM.b()>{});",
       "mfma is for gfx942 and gfx950"},
      {"constexpr TiledMma kM{wmma(Type::fp32, Type::fp32)}; Tile<Type::fp32, kM.c()> c;"
       "mma<kM>(c, Tile<Type::fp32, kM.a()>{}, Tile<Type::fp32, kM.b()>{});",
       "no fp32"}}},
};

TEST(Misuse, TheHostCompilerNamesTheCauseForAmd) {
  for (const auto& each : kWrongOnAmd) {
    expect_errors(each.second, [&] { compile_for_simulator(source_of(each.second), each.first); });
  }
}

TEST(Misuse, ClangNamesTheCauseForAmd) {
  for (const auto& each : kWrongOnAmd) {
    expect_errors(each.second, [&] { compile_hip(source_of(each.second), each.first); });
  }
}

}  // namespace
}  // namespace kachel::detail::test
