// The instructions that move data and join threads, and mma.sync. On a GPU these tests confirm the simulator's model.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <limits>

#include "sim/harness.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
KACHEL_DEVICE void indices(const Arguments& a) {
  output(a, grid_thread(a), 1000000 * block_count() + 1000 * block_index() + thread_index());
  if (thread_index() == 0) output(a, block_count() * a.threads + block_index(), shared_memory().value % 1024);
}

KACHEL_DEVICE void shuffles(const Arguments& a) {
  output(a, thread_index(), shuffle(input(a, thread_index()), 5 * thread_index() + 3));
}

KACHEL_DEVICE void votes(const Arguments& a) {
  output(a, thread_index(), arch::ballot(input(a, thread_index()) % 2 == 1));
}

// The halves of the block pass different numbers of barriers, so they must not share one.
KACHEL_DEVICE void named_barriers(const Arguments& a) {
  const int half = thread_index() / 64;
  u32 value = input(a, grid_thread(a));
  for (int round = 0; round < 1 + 2 * half; ++round) {
    share(thread_index(), value);
    sync_threads(1 + 14 * half, 64);
    value = shared(64 * half + (thread_index() + 17) % 64);
    sync_threads(1 + 14 * half, 64);
  }
  output(a, grid_thread(a), value);
}

KACHEL_DEVICE void warp_barrier(const Arguments& a) {
  share(thread_index(), input(a, thread_index()));
  sync_warp();
  output(a, thread_index(), shared(thread_index() ^ 31));
}

// Each lane has 16 bytes. Every third does not load, and every fifth does not store.
template <int Bytes>
KACHEL_DEVICE void widths(const Arguments& a) {
  const bool loads = lane() % 3 != 0;
  const char* from = loads ? a.in + 16 * lane() : nullptr;
  const SharedAddress place = shared_memory() + Bytes * lane();
  store<Bytes>(place, lane() % 2 == 0 ? load<Bytes>(from, loads) : load<Bytes, true>(from, loads));
  sync_warp();
  const Packet<Bytes> packet = load<Bytes>(place);
  const bool stores = lane() % 5 != 0;
  store<Bytes>(stores ? a.out + 16 * lane() : nullptr, packet, stores);
  output(a, 128 + lane(), packet.words[0]);
}

KACHEL_DEVICE void minimum(const Arguments& a) {
  const u64 high = input(a, 2 * grid_thread(a) + 1);
  atomic_min(reinterpret_cast<u64*>(a.out), high << 32 | input(a, 2 * grid_thread(a)));
}

template <bool Transpose>
KACHEL_DEVICE void matrices(const Arguments& a) {
  input_to_shared(a, 128);
  sync_block(a);
  store<16>(a.out + 16 * lane(), load_matrices<Transpose>(shared_memory() + 16 * (7 * lane() % 32)), true);
}

// Three groups, of which the second is empty. Every third lane fills with zeros.
template <int Bytes>
KACHEL_DEVICE void copies(const Arguments& a) {
  const int first = Bytes * lane();
  const int second = first + 32 * Bytes;
  copy_async<Bytes>(shared_memory() + first, a.in + first, lane() % 3 != 0);
  commit_copies();
  commit_copies();
  copy_async<Bytes>(shared_memory() + second, a.in + second, lane() % 3 != 0);
  commit_copies();
  wait_copies<2>();
  store<Bytes>(a.out + first, load<Bytes>(shared_memory() + first), true);
  wait_copies<0>();
  store<Bytes>(a.out + second, load<Bytes>(shared_memory() + second), true);
}

// Each thread has six words for each of two steps along K. The sums start from the bits of option 0.
template <Type T>
KACHEL_DEVICE void mma(const Arguments& a) {
  using Sum = typename Accumulator<T>::Sum;
  Sum c[4];
  for (Sum& sum : c) sum = bit_cast<Sum>(a.option[0]);
  for (int step = 0; step < 2; ++step) {
    u32 words[6];
    for (int i = 0; i < 6; ++i) words[i] = input(a, 12 * thread_index() + 6 * step + i);
    warp_mma<T>(c, words, words + 4);
  }
  for (int i = 0; i < 4; ++i) output(a, 4 * thread_index() + i, bit_cast<u32>(c[i]));
}

// Each thread has four words of A, four of B and the metadata for each of two steps along K.
template <Type T, int Selector>
KACHEL_DEVICE void sparse_mma(const Arguments& a) {
  float c[4] = {};
  for (int step = 0; step < 2; ++step) {
    u32 words[9];
    for (int i = 0; i < 9; ++i) words[i] = input(a, 18 * thread_index() + 9 * step + i);
    warp_sparse_mma<T, Selector>(c, words, words + 4, words[8]);
  }
  for (int i = 0; i < 4; ++i) output(a, 4 * thread_index() + i, bit_cast<u32>(c[i]));
}
)";

Kernels kernels() {
  return {kText,
          {"indices",
           "shuffles",
           "named_barriers",
           "warp_barrier",
           "widths<1>",
           "widths<2>",
           "widths<4>",
           "widths<8>",
           "widths<16>",
           "minimum",
           "matrices<false>",
           "matrices<true>",
           "copies<4>",
           "copies<8>",
           "copies<16>",
           "mma<Type::fp16>",
           "mma<Type::bf16>",
           "mma<Type::fp32>",
           "mma<Type::int8>",
           "votes",
           "sparse_mma<Type::fp16, 0>",
           "sparse_mma<Type::fp16, 1>",
           "sparse_mma<Type::bf16, 0>",
           "sparse_mma<Type::bf16, 1>"}};
}

void expect_sm80(const Call& call, const Words& expected) { expect_output(Arch::sm80, kernels(), call, expected); }

Call named_barriers_call(int blocks, u32 seed) {
  const std::size_t words = 128 * static_cast<std::size_t>(blocks);
  return {.name = "named_barriers",
          .blocks = blocks,
          .threads = 128,
          .shared_bytes = 512,
          .input = random_words(words, seed),
          .output_words = words};
}

Words after_named_barriers(const Words& input) {
  Words output(input.size());
  for (std::size_t i = 0; i < input.size(); ++i) {
    const std::size_t rounds = i % 128 < 64 ? 1 : 3;
    output[i] = input[(i / 64 * 64) + ((i + (17 * rounds)) % 64)];
  }
  return output;
}

TEST(Sm80, ThreadsKnowTheirPlaceEvenInAPartialWarp) {
  Words expected;
  for (u32 i = 0; i < 3 * 70; ++i) expected.push_back(3000000 + (1000 * (i / 70)) + (i % 70));
  append(expected, {0, 0, 0});
  expect_sm80({.name = "indices", .blocks = 3, .threads = 70, .shared_bytes = 16}, expected);
}

TEST(Sm80, ShuffleReadsTheSourceLaneModulo32) {
  const Words input = random_words(64);
  Words expected;
  for (std::size_t i = 0; i < 64; ++i) expected.push_back(input[(i / 32 * 32) + (((5 * i) + 3) % 32)]);
  expect_sm80({.name = "shuffles", .threads = 64, .input = input}, expected);
}

TEST(Sm80, BallotHasABitForEachLaneThatRuns) {
  const Words input = random_words(50);
  std::array<u32, 2> bits{};
  for (std::size_t i = 0; i < input.size(); ++i) bits[i / 32] |= input[i] % 2 << (i % 32);
  Words expected(32, bits[0]);
  expected.resize(input.size(), bits[1]);
  expect_sm80({.name = "votes", .threads = 50, .input = input}, expected);
}

TEST(Sm80, NamedBarriersAreIndependent) {
  const Call call = named_barriers_call(2, 1);
  expect_sm80(call, after_named_barriers(call.input));
}

TEST(Sm80, SyncWarpOrdersTheLanes) {
  const Words input = random_words(32);
  expect_sm80({.name = "warp_barrier", .shared_bytes = 128, .input = input}, Words(input.rbegin(), input.rend()));
}

TEST(Sm80, LoadsAndStoresMoveTheirWidthOnlyWhereValid) {
  const Words input = random_words(128);
  for (const std::size_t bytes : {1U, 2U, 4U, 8U, 16U}) {
    Words expected(160, kUnwritten);
    for (std::size_t lane = 0; lane < 32; ++lane) {
      std::array<u32, 4> packet{};
      if (lane % 3 != 0) std::memcpy(packet.data(), &input[4 * lane], bytes);
      if (lane % 5 != 0) std::memcpy(&expected[4 * lane], packet.data(), bytes);
      expected[128 + lane] = packet[0];
    }
    expect_sm80({.name = "widths<" + std::to_string(bytes) + ">", .shared_bytes = 512, .input = input}, expected);
  }
}

TEST(Sm80, AtomicMinComparesUnsigned64BitWords) {
  const Words input = random_words(384);
  u64 least = ~u64{0};
  for (std::size_t i = 0; i < input.size(); i += 2) least = std::min(least, u64{input[i + 1]} << 32 | input[i]);
  expect_sm80({.name = "minimum", .blocks = 3, .threads = 64, .input = input},
              {static_cast<u32>(least), static_cast<u32>(least >> 32)});
}

TEST(Sm80, LoadMatricesGivesEachLaneTwoElementsOfEachMatrix) {
  std::vector<u32> elements(256);
  for (u32 i = 0; i < elements.size(); ++i) elements[i] = 1000 + i;
  const auto at = [&](u32 matrix, u32 row, u32 col) { return elements[(8 * (7 * ((8 * matrix) + row) % 32)) + col]; };
  Words plain;
  Words transposed;
  for (u32 lane = 0; lane < 32; ++lane) {
    const u32 first = 2 * (lane % 4);
    for (u32 matrix = 0; matrix < 4; ++matrix) {
      plain.push_back(at(matrix, lane / 4, first) | at(matrix, lane / 4, first + 1) << 16);
      transposed.push_back(at(matrix, first, lane / 4) | at(matrix, first + 1, lane / 4) << 16);
    }
  }
  expect_sm80({.name = "matrices<false>", .shared_bytes = 512, .input = pack_halves(elements)}, plain);
  expect_sm80({.name = "matrices<true>", .shared_bytes = 512, .input = pack_halves(elements)}, transposed);
}

TEST(Sm80, AsyncCopiesLandByGroupAndFillWithZeros) {
  for (const std::size_t words : {1U, 2U, 4U}) {
    const Words input = random_words(64 * words);
    Words expected = input;
    for (std::size_t i = 0; i < expected.size(); ++i) {
      if (i / words % 32 % 3 == 0) expected[i] = 0;
    }
    expect_sm80({.name = "copies<" + std::to_string(4 * words) + ">", .shared_bytes = 1024, .input = input}, expected);
  }
}

/// `start` is 0 unless the type is int8.
void expect_warp_mma(Type type, int start) {
  const std::size_t depth = 64 / bytes_of(type);
  const Factor a = random_factor(type, 32, depth, 1);
  const Factor b = random_factor(type, 8, depth, 2);
  Words input;
  for (std::size_t thread = 0; thread < 64; ++thread) {
    for (std::size_t k = 0; k < depth; k += a.step()) {
      append(input, a.a_fragment(thread / 32 * 16, k, thread % 32));
      append(input, b.b_fragment(0, k, thread % 32));
    }
  }
  Words sums = product_fragments(a, b);
  for (u32& sum : sums) sum += static_cast<u32>(start);
  expect_sm80(
      {.name = std::string("mma<Type::") + name_of(type) + ">", .threads = 64, .options = {start}, .input = input},
      sums);
}

TEST(Sm80, WarpMmaAddsTheProduct) {
  for (const Type type : {Type::fp16, Type::bf16, Type::fp32, Type::int8}) expect_warp_mma(type, 0);
}

TEST(Sm80, WarpMmaWrapsItsIntegerSums) { expect_warp_mma(Type::int8, std::numeric_limits<int>::max()); }

void expect_sparse_mma(Type type, int selector) {
  const SparseFactor a = pruned(random_factor(type, 32, 64, 1));
  const Factor b = random_factor(type, 8, 64, 2);
  Words input;
  for (std::size_t thread = 0; thread < 64; ++thread) {
    for (const std::size_t k : {0U, 32U}) {
      append(input, a.kept.a_fragment(thread / 32 * 16, k / 2, thread % 32));
      append(input, b.b_fragment(0, k, thread % 32));
      append(input, b.b_fragment(0, k + 16, thread % 32));
      input.push_back(a.metadata(thread / 32 * 16, k, thread % 32, selector));
    }
  }
  const std::string name = fmt::format("sparse_mma<Type::{}, {}>", name_of(type), selector);
  expect_sm80({.name = name, .threads = 64, .input = input}, product_fragments(a.dense, b));
}

TEST(Sm80, WarpSparseMmaMultipliesTheKeptValues) {
  for (const Type type : {Type::fp16, Type::bf16}) {
    for (const int selector : {0, 1}) expect_sparse_mma(type, selector);
  }
}

TEST(Sm80, SeveralHostThreadsLaunchAtOnce) {
  on_targets(Arch::sm80, [](Target& target) {
    const auto launch_often = [&target](u32 seed) {
      const Call call = named_barriers_call(40, seed);
      for (int i = 0; i < 5; ++i) EXPECT_EQ(execute(target, kernels(), call), after_named_barriers(call.input));
    };
    std::array<std::future<void>, 4> threads;
    for (u32 seed = 0; seed < threads.size(); ++seed)
      threads[seed] = std::async(std::launch::async, launch_often, seed);
    for (auto& thread : threads) thread.get();
  });
}

}  // namespace
}  // namespace kachel::detail::test
