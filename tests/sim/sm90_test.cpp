// Hopper's clusters, mbarriers and TMA. On a GPU these tests confirm the simulator's model.
#include <gtest/gtest.h>

#include <cstring>

#include "sim/harness.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
KACHEL_DEVICE SharedAddress barrier() { return shared_memory() + 8192; }

KACHEL_DEVICE void sync_cluster() {
  cluster_arrive();
  cluster_wait();
}

KACHEL_DEVICE void make_barrier(int arrivals) {
  if (thread_index() == 0) {
    barrier_init(barrier(), arrivals);
    fence_barrier_init();
    fence_async_proxy();
  }
  sync_cluster();
}

KACHEL_DEVICE void overlapped(const Arguments& a) {
  let_next_kernel_start();
  const u32 value = input(a, thread_index());
  wait_for_previous_kernel();
  output(a, thread_index(), value);
}

// The elected lane outlives the rest of its warp.
KACHEL_DEVICE void elects(const Arguments& a) {
  const bool elected = elect_lane();
  u32 count = 0;
  for (int source = 0; source < 32; ++source) count += shuffle(elected ? 1 : 0, source);
  make_barrier(2);
  if (!elected) return;
  barrier_arrive(barrier());
  barrier_wait(barrier(), 0);
  output(a, warp(), count);
}

// Warp 0 copies through a ring of two stages, and never waits for a copy. Warp 1 reads other lanes' words.
KACHEL_DEVICE void copies_arrive(const Arguments& a) {
  const SharedAddress full = shared_memory() + 1024;
  const SharedAddress empty = full + 16;
  if (thread_index() < 4) barrier_init(full + 8 * thread_index(), 32);
  sync_block(a);
  for (int round = 0; round < 5; ++round) {
    const int stage = round % 2;
    if (warp() == 0) {
      barrier_wait(empty + 8 * stage, (round / 2 + 1) % 2);
      copy_async<4>(shared_memory() + 4 * (32 * stage + lane()), a.in + 4 * (32 * round + lane()), true);
      arrive_after_async_loads(full + 8 * stage);
    } else {
      barrier_wait(full + 8 * stage, round / 2 % 2);
      output(a, 32 * round + 31 - lane(), shared(32 * stage + 31 - lane()));
      barrier_arrive(empty + 8 * stage);
    }
  }
}

template <bool Transpose>
KACHEL_DEVICE void matrices(const Arguments& a) {
  store_matrices<Transpose>(shared_memory() + 16 * (7 * lane() % 32), load<16>(a.in + 16 * lane(), true));
  sync_block(a);
  shared_to_output(a, 128);
}

// The second warp ends without arriving.
template <int Bytes>
KACHEL_DEVICE void neighbours(const Arguments& a) {
  if (warp() == 1) return;
  const int slot = 16 * (32 * block_index() + lane());
  store<16>(shared_memory() + 16 * lane(), load<16>(a.in + slot, true));
  sync_cluster();
  const Packet<Bytes> packet = load<Bytes>(in_block(shared_memory(), (block_index() + 1) % 4) + 16 * lane());
  store<Bytes>(a.out + slot, packet, true);
  cluster_arrive_relaxed();
  cluster_wait();
}

// Rank 1 arrives only after something that rank 0 does between its arrival and its wait.
KACHEL_DEVICE void split_phases(const Arguments& a) {
  make_barrier(32);
  if (block_index() == 1) barrier_wait(barrier(), 0);
  share(lane(), input(a, grid_thread(a)));
  cluster_arrive();
  if (block_index() == 0) barrier_arrive(in_block(barrier(), 1));
  cluster_wait();
  output(a, grid_thread(a), load<4>(in_block(shared_memory() + 4 * lane(), 1 - block_index())).words[0]);
  sync_cluster();
}

// One warp hands values to another through a single slot.
KACHEL_DEVICE void phases(const Arguments& a) {
  const SharedAddress full = barrier();
  const SharedAddress empty = barrier() + 8;
  if (thread_index() == 0) barrier_init(empty, 32);
  make_barrier(32);
  for (int round = 0; round < 5; ++round) {
    if (warp() == 0) {
      barrier_wait(empty, (round + 1) % 2);
      share(lane(), input(a, 32 * round + lane()));
      barrier_arrive(full);
    } else {
      barrier_wait(full, round % 2);
      output(a, 32 * round + lane(), shared(lane()));
      barrier_arrive(empty);
    }
  }
}

// The options are x, y, z and the box's bytes.
template <int Rank>
KACHEL_DEVICE void loads_box(const Arguments& a) {
  make_barrier(1);
  if (thread_index() == 0) {
    prefetch_map(a.input_map);
    barrier_arrive_and_expect(barrier(), a.option[3]);
    if constexpr (Rank == 2) {
      load_box(shared_memory(), a.input_map, {a.option[0], a.option[1]}, barrier());
    } else {
      load_box(shared_memory(), a.input_map, {a.option[0], a.option[1], a.option[2]}, barrier());
    }
  }
  barrier_wait(barrier(), 0);
  shared_to_output(a, a.option[3] / 4);
}

template <int Rank>
KACHEL_DEVICE void stores_box(const Arguments& a) {
  input_to_shared(a, a.option[3] / 4);
  fence_async_proxy();
  sync_block(a);
  if (thread_index() != 0) return;
  if constexpr (Rank == 2) {
    store_box(a.output_map, {a.option[0], a.option[1]}, shared_memory());
  } else {
    store_box(a.output_map, {a.option[0], a.option[1], a.option[2]}, shared_memory());
  }
  commit_box_stores();
  commit_box_stores();
  wait_box_stores<1>();
}

// Each rank sends 128 bytes to all ranks but the next. The bytes set out before any barrier expects them.
template <int Rank>
KACHEL_DEVICE void multicasts(const Arguments& a) {
  const int rank = block_index() % 4;
  for (int i = lane(); i < 128; i += 32) share(i, 0);
  fence_async_proxy();
  make_barrier(1);
  if (thread_index() == 0) {
    const SharedAddress to = shared_memory() + 128 * rank;
    const u32 ranks = 15 ^ (1 << (rank + 1) % 4);
    if constexpr (Rank == 2) {
      multicast_box(to, a.input_map, {0, block_index()}, barrier(), ranks);
    } else {
      multicast_box(to, a.input_map, {0, block_index() % 2, block_index() / 2}, barrier(), ranks);
    }
  }
  sync_cluster();
  if (thread_index() == 0) barrier_arrive_and_expect(barrier(), 3 * 128);
  barrier_wait(barrier(), 0);
  shared_to_output(a, 128);
  sync_cluster();
}
)";

using Origin = std::array<int, 3>;

void expect_sm90(Call call, const Words& expected) {
  const Kernels kernels{kText,
                        {"overlapped", "elects", "matrices<false>", "matrices<true>", "neighbours<2>", "neighbours<4>",
                         "neighbours<8>", "neighbours<16>", "split_phases", "phases", "loads_box<2>", "loads_box<3>",
                         "stores_box<2>", "stores_box<3>", "multicasts<2>", "multicasts<3>", "copies_arrive"}};
  call.shared_bytes = 8192 + 16;
  expect_output(Arch::sm90, kernels, call, expected);
}

constexpr std::size_t kArrayWords = std::size_t{3} * 21 * 208 / 4;

/// Three planes of 21 rows of 208 bytes, of which the array has the first 180.
TensorMapSpec ragged_array(int rank, int element_bytes, int swizzle_bytes) {
  const int row_bytes = swizzle_bytes == 0 ? 48 : swizzle_bytes;
  return {.element_bytes = element_bytes,
          .rank = rank,
          .extents = {static_cast<std::uint64_t>(180 / element_bytes), 21, rank == 3 ? 3U : 1U},
          .stride_bytes = {208, std::uint64_t{21} * 208},
          .box = {static_cast<u32>(row_bytes / element_bytes), 16, rank == 3 ? 2U : 1U},
          .swizzle_bytes = swizzle_bytes};
}

std::size_t box_words(const TensorMapSpec& spec) {
  return static_cast<std::size_t>(spec.element_bytes) * spec.box[0] * spec.box[1] * spec.box[2] / 4;
}

/// Calls pair(word of the tile, word of the array) for all of the box that lies inside the array, whose rows are taken
/// to end at byte `row_end`.
void for_each_word(const TensorMapSpec& spec, Origin origin, const std::function<void(std::size_t, std::size_t)>& pair,
                   int row_end = 180) {
  const std::size_t row_bytes = static_cast<std::size_t>(spec.element_bytes) * spec.box[0];
  for (std::size_t word = 0; word < box_words(spec); ++word) {
    const std::size_t row = 4 * word / row_bytes;
    const std::size_t byte = 4 * word % row_bytes;
    const int x_bytes = (origin[0] * spec.element_bytes) + static_cast<int>(byte);
    const int y = origin[1] + static_cast<int>(row % spec.box[1]);
    const int z = origin[2] + static_cast<int>(row / spec.box[1]);
    if (x_bytes < 0 || x_bytes >= row_end || y < 0 || y >= 21 || z < 0 || z >= 3) continue;
    pair(swizzled_offset(row, byte, row_bytes, spec.swizzle_bytes) / 4,
         static_cast<std::size_t>((((21 * z) + y) * 208) + x_bytes) / 4);
  }
}

std::array<int, 4> box_options(const TensorMapSpec& spec, Origin origin) {
  return {origin[0], origin[1], origin[2], static_cast<int>(4 * box_words(spec))};
}

std::string describe(const TensorMapSpec& spec, Origin origin) {
  return testing::PrintToString(origin) + ", swizzle " + std::to_string(spec.swizzle_bytes) + ", element bytes " +
         std::to_string(spec.element_bytes);
}

void expect_load(const TensorMapSpec& spec, Origin origin) {
  SCOPED_TRACE(describe(spec, origin));
  const Words array = random_words(kArrayWords);
  Words tile(box_words(spec), 0);
  for_each_word(spec, origin, [&](std::size_t in_tile, std::size_t in_array) { tile[in_tile] = array[in_array]; });
  expect_sm90({.name = spec.rank == 2 ? "loads_box<2>" : "loads_box<3>",
               .options = box_options(spec, origin),
               .input = array,
               .input_map = spec},
              tile);
}

void expect_store(const TensorMapSpec& spec, Origin origin) {
  SCOPED_TRACE(describe(spec, origin));
  const Words tile = random_words(box_words(spec));
  Words array(kArrayWords, kUnwritten);
  for_each_word(spec, origin, [&](std::size_t in_tile, std::size_t in_array) { array[in_array] = tile[in_tile]; }, 192);
  expect_sm90({.name = spec.rank == 2 ? "stores_box<2>" : "stores_box<3>",
               .options = box_options(spec, origin),
               .input = tile,
               .output_map = spec},
              array);
}

TEST(Sm90, AnOverlappedKernelReadsEarlyAndWritesAfterItsWait) {
  const Words input = random_words(32);
  expect_sm90({.name = "overlapped", .overlap = true, .input_readable_early = true, .input = input}, input);
}

TEST(Sm90, OneLaneIsElectedAndGoesOnAlone) { expect_sm90({.name = "elects", .threads = 64}, {1, 1}); }

TEST(Sm90, CopiesArriveAtAnMbarrierWhenTheyHaveLanded) {
  const Words words = random_words(160);
  expect_sm90({.name = "copies_arrive", .threads = 64, .input = words}, words);
}

TEST(Sm90, StoreMatricesTakesTwoElementsOfEachMatrixFromEachLane) {
  std::vector<u32> registers(256);
  std::vector<u32> plain(256);
  std::vector<u32> transposed(256);
  const auto place = [](u32 matrix, u32 row, u32 col) { return (8 * (7 * ((8 * matrix) + row) % 32)) + col; };
  for (u32 i = 0; i < registers.size(); ++i) {
    const u32 lane = i / 8;
    const u32 matrix = i / 2 % 4;
    registers[i] = 1000 + i;
    plain[place(matrix, lane / 4, (2 * (lane % 4)) + (i % 2))] = registers[i];
    transposed[place(matrix, (2 * (lane % 4)) + (i % 2), lane / 4)] = registers[i];
  }
  expect_sm90({.name = "matrices<false>", .input = pack_halves(registers)}, pack_halves(plain));
  expect_sm90({.name = "matrices<true>", .input = pack_halves(registers)}, pack_halves(transposed));
}

TEST(Sm90, BlocksReadTheirNeighbourAndEndedThreadsCountAsArrived) {
  const Words input = random_words(1024);
  for (const std::size_t bytes : {2U, 4U, 8U, 16U}) {
    Words expected(input.size(), kUnwritten);
    for (std::size_t word = 0; word < input.size(); word += 4) {
      std::memcpy(&expected[word], &input[(word / 512 * 512) + ((word + 128) % 512)], bytes);
    }
    expect_sm90(
        {.name = "neighbours<" + std::to_string(bytes) + ">", .blocks = 8, .threads = 64, .cluster = 4, .input = input},
        expected);
  }
}

TEST(Sm90, ClusterArriveDoesNotWait) {
  const Words input = random_words(64);
  Words swapped(input.begin() + 32, input.end());
  append(swapped, Words(input.begin(), input.begin() + 32));
  expect_sm90({.name = "split_phases", .blocks = 2, .cluster = 2, .input = input}, swapped);
}

TEST(Sm90, MbarrierPhasesAlternate) {
  const Words input = random_words(160);
  expect_sm90({.name = "phases", .threads = 64, .input = input}, input);
}

TEST(Sm90, LoadBoxSwizzlesAndFillsWithZeros) {
  for (const int swizzle : {0, 32, 64, 128}) {
    for (const int bytes : {1, 2, 4}) {
      for (const Origin origin : {Origin{16 / bytes, 2}, {160 / bytes, 13}, {-16 / bytes, -3}, {0, 21}}) {
        expect_load(ragged_array(2, bytes, swizzle), origin);
      }
    }
  }
}

TEST(Sm90, LoadBoxTakesThreeDimensions) {
  for (const int swizzle : {0, 128}) {
    for (const Origin origin : {Origin{8, 1, 0}, {64, 9, 2}, {0, 0, -1}})
      expect_load(ragged_array(3, 2, swizzle), origin);
  }
}

TEST(Sm90, StoreBoxUndoesTheSwizzleAndStopsAtTheLastRow) {
  for (const int swizzle : {0, 32, 64, 128}) {
    for (const Origin origin : {Origin{8, 2}, {16, 13}, {0, 21}}) expect_store(ragged_array(2, 2, swizzle), origin);
  }
}

TEST(Sm90, StoreBoxTakesThreeDimensionsAndStopsAtTheEndOfEach) {
  for (const int swizzle : {0, 128}) {
    for (const Origin origin : {Origin{8, 1, 1}, {16, 9, 0}, {0, 0, 2}, {0, 0, 3}}) {
      expect_store(ragged_array(3, 2, swizzle), origin);
    }
  }
}

TEST(Sm90, StoreBoxWritesAllOfTheLastSixteenBytesOfARow) {
  for (const int swizzle : {0, 128}) expect_store(ragged_array(2, 2, swizzle), {80, 2});
}

TEST(Sm90, MulticastReachesTheNamedRanksEvenBeforeTheyExpectIt) {
  const Words rows = random_words(256);
  Words expected;
  for (std::size_t block = 0; block < 8; ++block) {
    for (std::size_t word = 0; word < 128; ++word) {
      const bool left_out = ((word / 32) + 1) % 4 == block % 4;
      expected.push_back(left_out ? 0 : rows[(block / 4 * 128) + word]);
    }
  }
  const TensorMapSpec spec{.element_bytes = 4, .rank = 2, .extents = {32, 8}, .stride_bytes = {128}, .box = {32, 1}};
  expect_sm90({.name = "multicasts<2>", .blocks = 8, .cluster = 4, .input = rows, .input_map = spec}, expected);
  const TensorMapSpec planes{
      .element_bytes = 4, .rank = 3, .extents = {32, 2, 4}, .stride_bytes = {128, 256}, .box = {32, 1, 1}};
  expect_sm90({.name = "multicasts<3>", .blocks = 8, .cluster = 4, .input = rows, .input_map = planes}, expected);
}

}  // namespace
}  // namespace kachel::detail::test
