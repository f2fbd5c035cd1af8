// Works out a Config's threads, registers and shared memory, for the host and the kernel alike. Only threads_of and
// shared_plan_of take any Config. The rest needs an oriented() one.
#pragma once

#include "kachel/gemm/operand.hpp"
#include "kachel/pipeline/shared_plan.hpp"
#include "kachel/pipeline/warp_split.hpp"

namespace kachel::detail {

/// The consumers are ordered by k group, and then by wave group.
struct Threads : WarpSplit {
  int wave_group = 0;
  int k_group = 0;
  int needed_registers = 0;  ///< This is an estimate.
};

/// A producer needs the first number of registers to issue TMA loads, and the second to make copies of its own.
inline constexpr int kFewestProducerRegisters = 32;
inline constexpr int kCopyingProducerRegisters = 56;
/// Through a descriptor it also holds a cursor for each of its rows.
inline constexpr int kDescriptorProducerRegisters = 120;

/// Returns the bytes that one part of a packed weight has in a tile's rows and `k` columns.
KACHEL_CONSTEXPR int packed_bytes(const Config& c, Part part, int k) {
  const PackedForm form = c.preshuffle ? packing_of(c).form(part) : PackedForm{};
  return form.slabs(rows_of(c, weight_side(c))) * form.units(k) * form.bytes();
}

KACHEL_CONSTEXPR int registers_for_packed_weights(const Config& c, int slabs) {
  if (!c.preshuffle) return 0;
  const Packing packing = packing_of(c);
  const int groups = has_groups(c) ? ceil_div(group_k(c), packing.scale_group) : 0;
  const int own_groups = shares_scales(c) ? groups / 4 : groups;
  const int scales =
      ceil_div(own_groups * (bits_of(packing.scale) + (packing.zeros ? 8 : 0)), packing.scale_rows > 1 ? 32 : 16);
  if (is_packed(c, Side::a)) return groups * c.tile.m / rows_with_one_scale(c);
  if (stages_weights(c)) return slabs * ((is_converted(c, Side::b) ? 4 : 0) + scales);
  const int codes = c.sparse ? group_k(c) * (bits_of(c.b) + 2) / 128 : group_k(c) * bits_of(c.b) / 64;
  return register_stages(c) * slabs * (codes + scales);
}

/// Returns the registers, over all threads, that a stage takes on its way to shared memory. A load of less than four
/// bytes still takes a whole register.
KACHEL_CONSTEXPR int staging_registers(const Config& c) {
  const ProblemTraits& traits = c.traits;
  const int a = greater<int>(traits.a_inputs, 1) * operand_of(c, Side::a).bytes();
  const int b = greater<int>(traits.b_inputs, 1) * operand_of(c, Side::b).bytes() +
                (!is_specialised(c) && stages_weights(c) ? packed_bytes(c, Part::codes, c.tile.k) : 0);
  const int load = lesser(c.vector_bytes, 4);
  return a / greater(load, bits_of(c.a) / 8) + b / greater(load, bits_of(c.b) / 8);
}

KACHEL_CONSTEXPR bool loads_by_cursors(const Config& c) {
  return c.traits.a_has_descriptor || c.traits.b_has_descriptor;
}

/// The compiler keeps an offset of 64 bits for each row that a thread gathers.
KACHEL_CONSTEXPR int registers_to_gather(const Config& c, int threads) {
  return gathers_rows(c) ? 2 * copy_distribution(c, Side::a, threads, false).one_per_row().elements() : 0;
}

KACHEL_CONSTEXPR int estimate_registers_on_amd(const Config& c, int consumers) {
  constexpr int kAddressesAndCounters = 56;
  const TiledMma whole = mma_of(c);
  const auto words = [&](Side side, Type type) {
    return (side == Side::a ? whole.b() : whole.a()).elements() * bits_of(type) / 32;
  };
  int held = whole.c().elements() + (partial_k(c) > 0 ? 2 * only(whole, {{}, partial_repeats(c)}).c().elements() : 0);
  for (int i = 0; i < 2; ++i) {
    const auto side = static_cast<Side>(i);
    const bool has_ring = is_packed(c, side) || operand_of(c, side).path == LoadPath::direct;
    if (has_ring) held += c.stages * group_k(c) / slice_k(c) * words(side, type_of(c, side));
    // The addresses and predicates of a step's transposing loads, of eight elements each, are all live at once.
    if (operand_of(c, side).path == LoadPath::direct)
      held += 4 * group_k(c) / slice_k(c) * words(side, Type::int32) / 8;
    if (!has_ring) held += words(side, multiplied_type(c, side)) / 2;
    if (is_converted(c, side)) held += words(side, multiplied_type(c, side)) / 2;
  }
  if (has_groups(c)) {
    const int rows = (scales_late(c) ? whole.c() : whole.a()).one_per_row().elements() + (c.traits.zeros ? 2 : 0);
    held += c.stages * rows * ceil_div(ceil_div<int>(group_k(c), c.traits.scale_group) * bits_of(c.traits.scale), 32);
  }
  // Each load in flight has an address besides, which without buffers takes two registers.
  const int staging = c.async ? 0 : staging_registers(c) / consumers;
  const int loads = staging / greater(c.vector_bytes / 4, 1);
  const bool converts_much = halves_fp8(c) || (c.b == Type::fp4 && gathers_rows(c) && c.unstable.wave_tile == 32);
  const int temporaries = is_scalar(c) ? 72 : converts_much && partial_k(c) > 0 ? 48 : 0;
  // A descriptor's cursors take more, and beside a ring of direct loads the estimate has no slack to cover that.
  const int cursors = loads_by_cursors(c) && has_load_path(c, LoadPath::direct) ? 3 * loads : 0;
  return kAddressesAndCounters + temporaries + held + registers_to_gather(c, consumers) + staging + cursors +
         loads * (c.unstable.buffers && !loads_by_cursors(c) ? 1 : 2);
}

/// Returns the temporaries of the warp loop's conversions. Widening fp4 needs some, and so does sm80, which has no bf16
/// multiply. There ptxas widens so early that a tail's values no longer fit beside them.
KACHEL_CONSTEXPR int registers_to_widen(const Config& c, int slabs) {
  const bool on_sm80 = c.arch == Arch::sm80;
  if (c.b == Type::fp4) return 4 * slabs + (!on_sm80 ? 0 : c.traits.tail == Tail::none ? 32 : 56);
  return on_sm80 && c.b == Type::int4 ? 12 : 0;
}

/// The buffered epilogue holds a piece of C, and the scales of its rows and columns. This counts them where they can
/// take more than the main loop does.
KACHEL_CONSTEXPR int registers_to_store(const Config& c, int sums) {
  if (c.traits.a_is_packed) return c.traits.a_row_scales ? lesser(sums + 80, 208) : 0;
  if (!packing_of(c).is_two_level()) return 0;
  return sums + 52 + 8 * mma_of(c).repeats.m + (c.traits.a_row_scales && c.tile.m <= 192 ? c.tile.m / 4 : 0);
}

KACHEL_CONSTEXPR int estimate_registers(const Config& c, int consumers) {
  if (is_amd(c.arch)) return estimate_registers_on_amd(c, consumers);
  constexpr int kAddressesAndCounters = 24;
  const ProblemTraits& traits = c.traits;
  const int slabs = mma_of(c).repeats.m;
  const int sums = slabs * c.tile.m / 2;
  const int partial = partial_k(c) > 0 ? only(mma_of(c), {{}, partial_repeats(c)}).c().elements() : 0;
  const int held = sums + partial + registers_for_packed_weights(c, slabs) +
                   (traits.a_scale_group == 0 ? 0
                    : traits.a_is_packed      ? 2 * slabs
                                              : partial / 4 * (c.tile.m > 192 ? 3 : 1));
  const int staging = c.async ? 0 : staging_registers(c);
  if (is_specialised(c)) {
    const int each_slab = expands_to_bytes(c) && partial > 0 ? 8 : 32;
    const int earlier_segments = c.unstable.serial_segments ? sums : 0;
    const int operands = earlier_segments + (!b_stays_in_stage(c)             ? each_slab * slabs
                                             : partial + earlier_segments > 0 ? 2
                                                                              : 32);
    const int storing = c.unstable.store_buffers > 0 ? registers_to_store(c, sums) : 0;
    const int producing = c.preshuffle ? staging / 128 * 5 / 4 : staging / 128 + 32;
    const int later_tiles = !traits.experts || !c.persistent ? 0 : gathers_rows(c) ? 16 : 8;
    return kAddressesAndCounters + later_tiles + greater(greater(held + operands, storing), producing);
  }
  // ptxas gathers more operands ahead of their use where partial sums break up the chains of sums.
  const int operands = 8 * slabs + (partial > 0 ? c.tile.m + 8 * slabs : c.tile.m / 2) +
                       (partial > 0 && partial_k(c) < kSliceK ? sums : 0);
  const int guards = (c.pad_n || c.pad_k ? 12 : 0) + registers_to_gather(c, consumers) +
                     (c.vector_bytes < 16 ? 12 : 0) +
                     (has_load_path(c, LoadPath::transposed_in_registers) ? (is_scalar(c) ? 44 : 24) : 0);
  // sm80 needs room for a step's 16-bit scales in fp32, or it spills where the groups are short.
  const bool widens_scales = c.arch == Arch::sm80 && scales_late(c) && is_half(traits.scale);
  const int scales = widens_scales ? 2 * slabs * ceil_div<int>(group_k(c), traits.scale_group) : 0;
  // With fewer registers, ptxas fills them all with fp4 that it widens early, and then spills an expert's rows.
  const int least = c.b == Type::fp4 && traits.experts ? (slabs > 1 ? 176 : 104) : 0;
  return greater(least, kAddressesAndCounters + held + operands + guards + registers_to_widen(c, slabs) + scales +
                            staging / consumers);
}

/// Returns what a producer keeps when it hands registers over. One that gathers holds an index and an offset for each
/// of its rows, and its share of their scales.
KACHEL_CONSTEXPR int registers_to_produce(const Config& c) {
  if (all_by_tma(c)) return kFewestProducerRegisters;
  if (loads_by_cursors(c)) return kDescriptorProducerRegisters;
  const int gathering = registers_to_gather(c, 128) * 3 / 2 + (c.traits.a_scale_group > 0 ? 16 : 0);
  return greater(int{kCopyingProducerRegisters},
                 gathers_rows(c) ? round_up(kFewestProducerRegisters + gathering, 8) : 0);
}

KACHEL_CONSTEXPR Threads threads_of(const Config& config) {
  const Config c = oriented(config);
  const int wave_group = instruction_of(c).warps() * traits_of(c.arch).lanes;
  const int consumers = wave_group * c.wave_groups * c.unstable.k_groups;
  const int needed = estimate_registers(c, consumers);
  const int blocks = c.unstable.blocks_per_sm;
  // With TMA, one warp for each operand is enough, and two for A's scales. But only a whole warpgroup can hand its
  // registers over.
  const int fewest = !is_specialised(c) ? 0 : all_by_tma(c) && !scales_have_own_warps(c) ? 64 : 128;
  const bool reallocates = is_specialised(c) && c.async && needed > registers_for(c.arch, consumers + fewest, blocks);
  const int kept = reallocates ? registers_to_produce(c) : 0;
  return {split_warps(c.arch, consumers, reallocates ? 128 : fewest, blocks, kept), wave_group,
          wave_group * c.wave_groups, needed};
}

struct SharedPlan {
  SharedBuffers a = {};
  SharedBuffers b = {};       ///< A packed B uses `packed` instead.
  SharedBuffers stores = {};  ///< These are the buffered epilogue's.
  SharedBuffers packed[kPartCount] = {};
  SharedBuffers a_scales = {};
  SharedBuffers sums = {};    ///< The reducing epilogue has a tile for each k group.
  SharedBuffers tokens = {};  ///< These are the rows of the TokenTable.
  int ring = 0;               ///< This is the offset of the ring's mbarriers.
  int bytes = 0;
};

/// Whether TMA empties the store buffers, and not the threads. It cannot stop at an expert's last row or follow a
/// descriptor, and a gate's lines are too short for its swizzle.
KACHEL_CONSTEXPR bool stores_by_tma(const Config& c) {
  return c.unstable.store_buffers > 0 && !c.traits.experts && !c.traits.gated && !c.traits.c_has_descriptor;
}

/// Returns the shape of the piece of the transposed accumulator that goes through a store buffer.
KACHEL_CONSTEXPR Coord store_piece(const Config& c) {
  if (!c.traits.c_row_major) return {64, 64};
  // Each piece costs two barriers, so a few that overlap beat many narrow ones that divide the tile.
  const int dividing = common_divisor(c.tile.m, 64);
  return {64, dividing >= 32 || c.tile.m <= 128 ? dividing : round_up(c.tile.m / ceil_div(c.tile.m, 64), 16)};
}

/// Returns the layout of the transposed tile of C, contiguous as C is. The padding of each line puts a fragment's lanes
/// in different banks.
KACHEL_CONSTEXPR Layout sums_layout(const Config& c) {
  return c.traits.c_row_major ? Layout::strided(c.tile.n, c.tile.m, 1, c.tile.n + 4)
                              : Layout::strided(c.tile.n, c.tile.m, c.tile.m | 8, 1);
}

KACHEL_CONSTEXPR SharedPlan shared_plan_of(const Config& config) {
  constexpr int kBoxAlignment = 128;
  const Config c = oriented(config);
  SharedPlan plan;
  // The swizzled kinds come first, as they need an alignment of 1024 bytes and keep it.
  plan.a = {0, operand_of(c, Side::a).bytes(), c.stages};
  plan.b = plan.a.then(operand_of(c, Side::b).bytes(), c.stages);
  plan.stores = plan.b.then(store_piece(c).col * kSwizzleBytes, c.unstable.store_buffers * c.wave_groups);
  SharedBuffers last = plan.stores;
  for (int part = 0; part < kPartCount; ++part) {
    const int bytes = stages_weights(c) ? packed_bytes(c, static_cast<Part>(part), c.tile.k) : 0;
    last = plan.packed[part] = last.then(bytes, c.stages, kBoxAlignment);
  }
  const int a_group = c.traits.a_scale_group;
  plan.a_scales = last.then(a_group > 0 ? c.tile.k / a_group * rows_of(c, token_side(c)) * 4 : 0, c.stages);
  // The sums take the place of the stages, unless producers are filling those for the next tile meanwhile.
  plan.sums = {is_specialised(c) && c.persistent ? plan.a_scales.end() : 0, round_up(sums_layout(c).size * 4, 16),
               c.unstable.store_buffers == 0 ? c.unstable.k_groups : 0};
  plan.tokens = {greater(plan.a_scales.end(), plan.sums.end()), has_small_steps(c.traits) ? c.tile.m * 4 : 0, 3};
  plan.ring = plan.tokens.end();
  plan.bytes = plan.ring + (is_specialised(c) ? 2 * c.stages * 8 : 0);
  return plan;
}

// Device code uses these variables, so that the compiler evaluates each function only once.
template <Config C>
inline constexpr Threads kThreads = threads_of(C);
template <Config C>
inline constexpr SharedPlan kShared = shared_plan_of(C);

}  // namespace kachel::detail
