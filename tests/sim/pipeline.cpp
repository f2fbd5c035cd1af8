#include "sim/pipeline.hpp"

namespace kachel::detail::test {
namespace {

// The input is one array of 128 rows of A and then 64 of B.
constexpr const char* kText = R"(
constexpr int kSteps = 6;
constexpr int kStages = 2;
constexpr int kStageBytes = 192 * 128;

KACHEL_DEVICE SharedAddress stage(int step) { return shared_memory() + step % kStages * kStageBytes; }
KACHEL_DEVICE SharedAddress full(int step) { return shared_memory() + kStages * kStageBytes + step % kStages * 16; }
KACHEL_DEVICE SharedAddress empty(int step) { return full(step) + 8; }
KACHEL_DEVICE u64 descriptor(SharedAddress tile) { return 1ULL << 62 | 64ULL << 32 | tile.value >> 4; }

KACHEL_DEVICE void produce(const Arguments& a) {
  shrink_registers<40>();
  if (warp() != 8 || !elect_lane()) return;
  for (int step = 0; step < kSteps; ++step) {
    barrier_wait(empty(step), (step / kStages + 1) % 2);
    barrier_arrive_and_expect(full(step), kStageBytes);
    load_box(stage(step), a.input_map, {64 * step, 0}, full(step));
  }
}

KACHEL_DEVICE void consume(const Arguments& a) {
  grow_registers<232>();
  const bool too_soon = a.option[0] != 0;
  float c[32] = {};
  for (int step = 0; step < kSteps; ++step) {
    barrier_wait(full(step), step / kStages % 2);
    for (float& sum : c) pin(sum);
    warpgroup_fence();
    KACHEL_UNROLL
    for (int k = 0; k < 128; k += 32) {
      const u64 rows = descriptor(stage(step) + warp() / 4 * 64 * 128 + k);
      warpgroup_mma<WgmmaForm{64, Type::bf16}>(c, rows, descriptor(stage(step) + 128 * 128 + k), true);
    }
    warpgroup_commit();
    if (too_soon && lane() == 0) barrier_arrive(empty(step));
    warpgroup_wait<0>();
    for (float& sum : c) pin(sum);
    if (!too_soon && lane() == 0) barrier_arrive(empty(step));
  }
  KACHEL_UNROLL
  for (int i = 0; i < 32; ++i) output(a, 32 * thread_index() + i, bit_cast<u32>(c[i]));
}

KACHEL_DEVICE void pipeline(const Arguments& a) {
  if (thread_index() < kStages) {
    barrier_init(full(thread_index()), 1);
    barrier_init(empty(thread_index()), 8);
    fence_barrier_init();
    fence_async_proxy();
  }
  sync_block(a);
  if (warp() >= 8) {
    produce(a);
  } else {
    consume(a);
  }
}
)";

}  // namespace

Pipeline make_pipeline() {
  constexpr std::size_t kDepth = 384;
  const Factor a = random_factor(Type::bf16, 128, kDepth, 1);
  const Factor b = random_factor(Type::bf16, 64, kDepth, 2);
  Words input = pack_halves(a.codes);
  append(input, pack_halves(b.codes));
  const TensorMapSpec spec{.element_bytes = 2,
                           .rank = 2,
                           .extents = {kDepth, 192},
                           .stride_bytes = {2 * kDepth},
                           .box = {64, 192},
                           .swizzle_bytes = 128};
  return {{kText, {"pipeline"}, 384},
          {.name = "pipeline", .threads = 384, .shared_bytes = (2 * 192 * 128) + 32, .input = input, .input_map = spec},
          product_fragments(a, b)};
}

}  // namespace kachel::detail::test
