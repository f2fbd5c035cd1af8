// Tiles that the copy engine moves, and tiles in another block's shared memory.
#include "tile/harness.hpp"
#include "tile/packing.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
constexpr Coord kShape{16, 128};
constexpr Distribution kOperand = kFragment.repeat(kCol, 2).spread(kCol, 4);

template <Type T>
using Stage = SharedView<T, swizzled_layout(T, kShape)>;

KACHEL_DEVICE SharedAddress barriers() { return arch::shared_memory() + 32768; }

/// Four warps drain a ring of two stages, and a fifth fills it with five tiles that lie below each other.
template <Type T>
KACHEL_DEVICE void load_through_ring(const Arguments& a) {
  StageRing<2> ring(barriers());
  ring.initialise(a.threads, 1, 4);
  const bool produces = warp_index() == 4;
  if (produces && !elect_lane()) return;
  for (int row = 0; row < 80; row += 16, ring.advance()) {
    const Stage<T> stage(arch::shared_memory() + ring.slot() * Stage<T>::kBytes);
    if (produces) {
      ring.wait_until_empty();
      async_load_tile(stage, a.in_map, a.in_origin + Coord{row, 0}, ring.expect(Stage<T>::kBytes));
    } else {
      arch::sync_warp();
      if (row > 0) ring.release_previous();
      ring.wait_until_full();
      copy<kOperand>(Plain<T>(a.out), {row, 0}, stage, {});
    }
  }
}

KACHEL_DEVICE void multicast(const Arguments& a) {
  const Multicast<2> sharers{.index = arch::block_index()};
  const StageRing<1, 2> ring(barriers(), sharers);
  ring.initialise(a.threads, 1, 4);
  const Stage<Type::bf16> stage(arch::shared_memory());
  if (arch::thread_index() == 0) async_load_tile(stage, a.in_map, a.in_origin, ring.expect(stage.kBytes), sharers);
  ring.wait_until_full();
  copy<kOperand>(Plain<Type::bf16>(a.out), {16 * sharers.index, 0}, stage, {});
  sync_cluster();
}

KACHEL_DEVICE void load_packed(const Arguments& a) {
  const StageRing<1> ring(barriers());
  ring.initialise(a.threads, 1, 4);
  const SharedPackedView<Type::bf16, kFragment, Coord{32, 128}> stage(arch::shared_memory());
  if (arch::thread_index() == 0) async_load_tile(stage, a.in_map, a.in_origin, ring.expect(stage.kBytes));
  ring.wait_until_full();
  copy<kOperand.repeat(kRow, 2)>(Plain<Type::bf16>(a.out), {}, stage, {});
}

template <Type T>
KACHEL_DEVICE void store(const Arguments& a) {
  const Stage<T> stage(arch::shared_memory());
  copy<kOperand>(stage, {}, Plain<T>(a.in), {});
  publish_to_async_units();
  sync_threads(a.threads);
  if (arch::thread_index() != 0) return;
  prefetch_tensor_map(a.out_map);
  async_store_tile(a.out_map, a.out_origin, stage);
  wait_async_stores<0>();
}

KACHEL_DEVICE void exchange(const Arguments& a) {
  const int rank = arch::block_index();
  const Stage<Type::bf16> stage(arch::shared_memory());
  copy<kOperand>(stage, {}, Plain<Type::bf16>(a.in), {16 * rank, 0});
  sync_cluster();
  copy<coalesced(kShape, 8, 128)>(Plain<Type::bf16>(a.out), {16 * rank, 0}, stage.in_block(1 - rank), {});
  done_with_other_blocks();
  wait_until_others_are_done();
}

/// Three groups of two warps. In its turn each warp adds up what both warps of the group before have left, and 1.
KACHEL_DEVICE void take_turns(const Arguments& a) {
  const int group = warp_index() / 2;
  const Coord own{group, warp_index() % 2};
  const SharedView<Type::fp32, Layout::strided(3, 2, 2)> left(shared_memory());
  const PingPong<3, 2 * kLanes> turns(group);
  Tile<Type::fp32, Distribution{}> value;
  if (lane_index() == 0) store_element(left, own, value);
  sync_threads(a.threads);
  turns.start();
  for (int round = 0; round < 5; ++round) {
    turns.wait();
    if (lane_index() == 0) {
      const int before = (group + 2) % 3;
      value.set(0, load_element(left, {before, 0}).get(0) + load_element(left, {before, 1}).get(0) + 1);
      store_element(left, own, value);
      store_element(Plain<Type::fp32>(a.out), {3 * round + group, own.col}, value);
    }
    turns.pass_on();
  }
}
)";

constexpr Coord kShape{16, 128};
const std::vector<Type> kTypes = {Type::bf16, Type::fp32, Type::fp8};

std::string of_type(const std::string& function, Type type) { return function + "<Type::" + name_of(type) + ">"; }

Kernels kernels() {
  Kernels all{kText, {"multicast", "load_packed", "exchange", "take_turns"}, Arch::sm90};
  for (const Type type : kTypes) {
    all.functions.insert(all.functions.end(), {of_type("load_through_ring", type), of_type("store", type)});
  }
  return all;
}

TensorMapSpec swizzled_map(const Matrix& matrix, u32 box_rows) {
  const int bytes = bits_of(matrix.type) / 8;
  return {.element_bytes = bytes,
          .rank = 2,
          .extents = {static_cast<u32>(matrix.shape.col), static_cast<u32>(matrix.shape.row)},
          .stride_bytes = {static_cast<u32>((matrix.shape.col + matrix.storage.gap) * bytes)},
          .box = {128U / bytes, box_rows},
          .swizzle_bytes = 128};
}

TEST(Tma, LoadsThroughARingWithZerosBeyondEachEdge) {
  for (const Type type : kTypes) {
    Call call{.function = of_type("load_through_ring", type), .threads = 160};
    call.in = random_codes(type, {90, 160}, {.gap = 16});
    call.in_map = swizzled_map(call.in, 16);
    for (const Coord origin : {Coord{3, 16}, {-5, -32}, {41, 112}}) {
      call.in_origin = origin;
      expect_output(kernels(), call, window_of(call.in, origin, {80, 128}));
    }
  }
}

TEST(Tma, MulticastsToBothBlocks) {
  const Matrix in = random_codes(Type::bf16, {20, 160});
  expect_output(kernels(),
                {.function = "multicast",
                 .blocks = 2,
                 .cluster = 2,
                 .in = in,
                 .in_origin = {7, 48},
                 .in_map = swizzled_map(in, 8)},
                make_matrix(in.type, {32, 128}, [&](int row, int col) { return in.code(7 + row % 16, 48 + col); }));
}

TEST(Tma, LoadsAPackedMatrix) {
  const Matrix plain = random_codes(Type::bf16, {48, 160});
  const TensorMapSpec map{
      .element_bytes = 4, .rank = 3, .extents = {128, 10, 3}, .stride_bytes = {512, 5120}, .box = {128, 8, 2}};
  for (const Coord origin : {Coord{16, 16}, {32, 96}}) {
    expect_output(kernels(),
                  {.function = "load_packed", .in = pack_fragments(plain), .in_origin = origin, .in_map = map},
                  window_of(plain, origin, {32, 128}));
  }
}

TEST(Tma, StoresWhatLiesInsideTheArray) {
  for (const Type type : kTypes) {
    const Matrix in = random_codes(type, kShape);
    for (const Coord origin : {Coord{3, 16}, {17, 112}}) {
      const auto code = [&](int row, int col) {
        const Coord where{row - origin.row, col - origin.col};
        return in.contains(where.row, where.col) ? in.code(where.row, where.col) : unwritten(type);
      };
      const Matrix expected = make_matrix(type, {24, 160}, code, {.gap = 16});
      expect_output(
          kernels(),
          {.function = of_type("store", type), .in = in, .out_origin = origin, .out_map = swizzled_map(expected, 16)},
          expected);
    }
  }
}

TEST(Cluster, ReadsAnotherBlocksView) {
  const Matrix in = random_codes(Type::bf16, {32, 128});
  expect_output(kernels(), {.function = "exchange", .blocks = 2, .cluster = 2, .in = in},
                make_matrix(in.type, in.shape, [&](int row, int col) { return in.code(row ^ 16, col); }));
}

TEST(PingPong, GoesRoundTheGroupsAndWaitsForEachWarp) {
  expect_output(kernels(), {.function = "take_turns", .threads = 192},
                make_matrix(Type::fp32, {15, 2},
                            [](int turn, int) { return encode(Type::fp32, static_cast<float>((2 << turn) - 1)); }));
}

TEST(Tma, CompilesForGpus) { expect_compiles_for_gpus(kernels().source(), Arch::sm90); }

}  // namespace
}  // namespace kachel::detail::test
