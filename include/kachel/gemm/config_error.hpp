// Finds why a Config is invalid. One function serves both the compile error and the run-time error.
#pragma once

#include "kachel/gemm/resources.hpp"

namespace kachel::detail {

/// The message reads "<subject> is <value>, but <rule>".
struct ConfigError {
  const char* subject = nullptr;
  int value = 0;
  const char* rule = nullptr;
  bool of_resources = false;  ///< Only resources are short, so fewer stages or a lower occupancy may mend it.

  KACHEL_CONSTEXPR bool found() const { return rule != nullptr; }
};

KACHEL_CONSTEXPR bool within(int value, int lowest, int highest) { return value >= lowest && value <= highest; }

KACHEL_CONSTEXPR bool can_multiply_packed(Type a, Type b, bool two_level = false) {
  if (is_half(a)) return b == a || is_narrow(b);
  return is_fp8(a) ? is_fp8(b) || bits_of(b) == 4 : a == Type::int8 && (b == a || two_level);
}

KACHEL_CONSTEXPR bool can_multiply_unpacked(Type a, Type b) {
  const auto widens = [](Type narrow, Type wide) { return is_narrow(narrow) && bits_of(narrow) == 8 && is_half(wide); };
  return can_multiply(a, b) || widens(a, b) || widens(b, a);
}

/// Whether a packed weight can be wgmma's second operand. A tile can then have a width that fills the SMs evenly, and a
/// thread needs the scales of only two tokens.
KACHEL_CONSTEXPR bool can_be_second(Type a, Type b, bool sparse, const ProblemTraits& traits) {
  return bits_of(a) == bits_of(b) && !sparse && !traits.gated && !traits.experts && !has_small_steps(traits) &&
         (is_half(a) || traits.scale_group == 0 || traits.scale_rows >= kSlabRows);
}

KACHEL_CONSTEXPR bool is_group(int size, int least) { return size == 0 || (is_power_of_two(size) && size >= least); }

KACHEL_CONSTEXPR ConfigError error_in_types(const Config& c) {
  const ProblemTraits& traits = c.traits;
  if (c.preshuffle && !can_multiply_packed(c.a, c.b, packing_of(c).is_two_level())) {
    return {"the bit width of b", bits_of(c.b),
            "a packed b must be of a's type, or narrow and fit to multiply with it"};
  }
  if (!c.preshuffle && !can_multiply_unpacked(c.a, c.b)) {
    return {"the bit width of b", bits_of(c.b), "a and b must be of one type, or each fp8 or bf8, or of 16 and 8 bits"};
  }
  if (is_fnuz(c.a) && c.arch != Arch::gfx942) {
    return {"the exponent's bias of a", format_of(c.a).bias, "only gfx942 multiplies FNUZ: convert it to fp8 or bf8"};
  }
  if (!is_half(c.c) && c.c != Type::fp32 && !(c.c == Type::int32 && c.a == Type::int8 && c.b == c.a && !c.preshuffle)) {
    return {"the bit width of c", bits_of(c.c), "c must be bf16, fp16 or fp32, or int32 for unpacked int8"};
  }
  if (!is_group(traits.scale_group, c.sparse ? kSliceK : 16)) {
    return {"the scales' group", traits.scale_group, "it must be 0, 16, 32, 64 or 128, and if sparse not under 64"};
  }
  if (!is_group(traits.a_scale_group, 32)) return {"a's group", traits.a_scale_group, "it must be 0, 32, 64 or 128"};
  if (c.preshuffle && !c.transpose_c && (is_amd(c.arch) || !can_be_second(c.a, c.b, c.sparse, traits))) {
    return {"transpose_c", 0, "a packed weight is laid out as the instruction's first operand: use 1"};
  }
  if (c.sparse && !(c.preshuffle && (is_half(c.b) || is_fp8(c.b)))) {
    return {"sparse", 1, "only a packed weight of bf16, fp16, fp8 or bf8 can be"};
  }
  return {};
}

KACHEL_CONSTEXPR ConfigError error_in_ranges(const Config& c) {
  const Config::Unstable& u = c.unstable;
  if (is_specialised(c) && !traits_of(c.arch).warpgroups) {
    return {"unstable.loop", 1, "the specialised loop needs sm90: use the warp loop"};
  }
  if (u.wave_tile != 16 && (u.wave_tile != 32 || !is_gfx9(c.arch))) {
    return {"unstable.wave_tile", u.wave_tile, "it must be 16, or on gfx942 and gfx950 also 32"};
  }
  if (is_specialised(c) && is_scalar(c)) {
    return {"unstable.loop", 1, "wgmma has no true fp32: use the warp loop, or fast_math"};
  }
  if (!within(c.stages, 1, 16)) return {"stages", c.stages, "it must be from 1 to 16"};
  if (!within(c.wave_groups, 1, 16)) return {"wave_groups", c.wave_groups, "it must be from 1 to 16"};
  if (!within(u.k_groups, 1, 16)) return {"unstable.k_groups", u.k_groups, "it must be from 1 to 16"};
  if (!within(u.multicast, 1, 4)) return {"unstable.multicast", u.multicast, "it must be from 1 to 4"};
  if (!within(u.store_buffers, 0, 8)) return {"unstable.store_buffers", u.store_buffers, "it must be from 0 to 8"};
  if (!within(u.blocks_per_sm, 1, 8)) return {"unstable.blocks_per_sm", u.blocks_per_sm, "it must be from 1 to 8"};
  if (!within(c.split_k, 1, u.stream_k ? 1024 : traits_of(c.arch).max_cluster / u.multicast)) {
    return {"split_k", c.split_k, "a cluster sums 1 to 8 parts on sm90, 1 elsewhere, and the workspace up to 1024"};
  }
  if (!is_power_of_two(c.vector_bytes) ||
      !within(c.vector_bytes, lesser(bits_of(c.a), bits_of(c.preshuffle ? c.a : c.b)) / 8, 16)) {
    return {"vector_bytes", c.vector_bytes, "it must be a power of two from an element's size to 16"};
  }
  return {};
}

/// K must be whole panels of shared memory, and a group of scales must not straddle two steps or two k groups.
KACHEL_CONSTEXPR bool suits_k(const Config& c, int k) {
  const int panel = greater(swizzle_width(c.a), c.preshuffle ? 0 : swizzle_width(c.b));
  return k > 0 && k % panel == 0 && (!c.preshuffle || k == kSliceK || k % 128 == 0);
}

KACHEL_CONSTEXPR bool has_whole_lines(const Operand& operand) {
  if (operand.contiguous == Axis::col || operand.path == LoadPath::direct) return true;
  return operand.shape.row % (operand.path == LoadPath::transposed_in_registers ? 32 : swizzle_width(operand.type)) ==
         0;
}

/// Returns how much of K has the same scales, which one matrix instruction must not exceed, or 0 if there is no limit.
KACHEL_CONSTEXPR int scaled_k(const Config& c) {
  return common_divisor<int>(has_groups(c) && !scales_late(c) ? c.traits.scale_group : 0, partial_k(c));
}

KACHEL_CONSTEXPR ConfigError error_in_tile(const Config& c) {
  const Shape tile = c.tile;
  if (!within(tile.m, 8, 256) || tile.m % 8 != 0) return {"tile.m", tile.m, "it must be a multiple of 8, up to 256"};
  if (is_specialised(c) && !is_wgmma_width(instruction_of(c).shape.n)) {
    return {"tile.m", tile.m,
            "the specialised loop takes 8 or a multiple of 16, and with partial sums over 192 one of 32"};
  }
  if (is_amd(c.arch) && tile.m % c.unstable.wave_tile != 0) {
    return {"tile.m", tile.m, "on AMD it must be a multiple of the wave tile, 16 or 32"};
  }
  if (is_packed(c, Side::a) && (!is_specialised(c) || tile.m % kSlabRows != 0)) {
    return {"tile.m", tile.m, "a packed second operand needs the specialised loop and a multiple of 16"};
  }
  const int rows = sharing_groups(c) * instruction_of(c).shape.m;
  if (tile.n % rows != 0 || !within(tile.n / rows, 1, 8)) {
    return {"tile.n", tile.n,
            "it must be 1 to 8 times wave_groups * 16 (* 64 in the specialised loop, or the wave tile)"};
  }
  if (c.traits.tail != Tail::none && (!is_power_of_two(tile.n) || !within(tile.n, c.traits.tail_span, 256))) {
    return {"tile.n", tile.n, "it must be a power of two up to 256, and hold a whole head or sum of squares"};
  }
  if (tile.k > 4096 || !suits_k(c, tile.k)) {
    return {"tile.k", tile.k, "it must be whole 128 bytes, up to 4096; for a packed weight 64 or a multiple of 128"};
  }
  if (tile.k % c.unstable.k_groups != 0 || !suits_k(c, group_k(c))) {
    return {"unstable.k_groups", c.unstable.k_groups, "tile.k over it must be a valid tile.k"};
  }
  if (scaled_k(c) % instruction_of(c).shape.k != 0) {
    return {"a group of scales", scaled_k(c), "this matrix instruction takes more of K at once"};
  }
  const char* whole_lines =
      "an operand that is not K-major needs a multiple of 128 bytes (32 rows if transposed in registers)";
  if (!has_whole_lines(operand_of(c, Side::a))) return {"tile.m", tile.m, whole_lines};
  if (!has_whole_lines(operand_of(c, Side::b))) return {"tile.n", tile.n, whole_lines};
  return {};
}

/// Returns the most lines that one of the kernel's TMA loads of an unpacked operand would have.
KACHEL_CONSTEXPR int tallest_box(const Config& c) {
  const int of_a = operand_of(c, Side::a).lines() / greater(c.unstable.multicast, 1);
  return greater(of_a, operand_of(c, Side::b).lines());
}

inline constexpr int kTallestBox = 256;

KACHEL_CONSTEXPR bool can_multicast(const Config& c) {
  return all_by_tma(c) && !is_packed(c, Side::a) && operand_of(c, Side::a).lines() % (8 * c.unstable.multicast) == 0;
}

/// Whether an unpacked operand has to pass through registers on its way to its stage.
KACHEL_CONSTEXPR bool is_reworked(const Config& c) {
  return has_load_path(c, LoadPath::transposed_in_registers) || c.traits.a_inputs > 0 || c.traits.b_inputs > 0;
}

/// gfx9's loads to shared memory require that every wave makes equally many, and that each keeps its position in the
/// swizzle from one load to the next.
KACHEL_CONSTEXPR bool fills_line_after_line(const Config& c, Side side) {
  if (is_packed(c, side)) return true;
  const Operand operand = operand_of(c, side);
  const Axis across = other(operand.contiguous);
  const int threads = threads_of(c).consumers;
  const Distribution copy = copy_distribution(c, side, threads, false);
  const int period = operand.stage_layout().dims[across == Axis::row ? 0 : 1].period;
  return copy.threads() == threads && (copy.thread.place(threads - 1).along(across) + 1) % period == 0;
}

KACHEL_CONSTEXPR ConfigError error_in_amd_switches(const Config& c) {
  const Config::Unstable& u = c.unstable;
  if (!is_amd(c.arch)) {
    if (u.buffers) return {"unstable.buffers", 1, "only AMD has buffer instructions"};
    return {};
  }
  if (!c.async) return {};
  if (is_indirect(c, Side::a) || is_indirect(c, Side::b)) {
    return {"async", 1, "on AMD a descriptor or a gather needs async=0"};
  }
  if (!is_gfx9(c.arch)) return {"async", 1, "gfx1201 cannot load straight to shared memory: use async=0"};
  if (!u.buffers) return {"async", 1, "on AMD it needs buffer loads, and so strides that are short and not negative"};
  if (!fills_line_after_line(c, Side::a) || !fills_line_after_line(c, Side::b)) {
    return {"async", 1,
            "all waves must share a stage evenly, and cover its swizzle: use other wave_groups, or async=0"};
  }
  return {};
}

KACHEL_CONSTEXPR ConfigError error_in_feeds(const Config& c) {
  const Config::Unstable& u = c.unstable;
  if (is_specialised(c) && is_converted(c, Side::a)) {
    return {"transpose_c", 1, "wgmma can widen only its first operand: use the other value, or the warp loop"};
  }
  if (c.async && c.vector_bytes < 4) {
    return {"vector_bytes", c.vector_bytes, "async copies need 4 or more: use async=0"};
  }
  if (c.async && is_reworked(c)) {
    return {"async", 1, "a prologue, or an operand that no transposing load reads, needs registers: use async=0"};
  }
  if ((by_tma(c, Side::a) || by_tma(c, Side::b)) && c.async && tallest_box(c) > kTallestBox) {
    return {"an operand's lines in a stage", tallest_box(c), "TMA moves 256 at most: use a smaller tile, or async=0"};
  }
  if (has_patches(c) && !(by_tma(c, Side::a) || by_tma(c, Side::b))) {
    return {"async", c.async ? 1 : 0, "only the specialised loop's TMA loads in im2col mode"};
  }
  if (u.scaling == Scaling::fine && (c.a != Type::bf16 || !has_groups(c))) {
    return {"unstable.scaling", 1, "the fine way is for bf16 activations, and a weight whose groups have scales"};
  }
  if (u.multicast > 1 && !can_multicast(c)) {
    return {"unstable.multicast", u.multicast,
            "it needs the specialised loop, async, 16-byte vectors, and a multiple of 8 lines of A a block"};
  }
  return error_in_amd_switches(c);
}

/// Whether the blocks that split K are one cluster.
KACHEL_CONSTEXPR bool splits_in_cluster(const Config& c) { return c.split_k > 1 && !c.unstable.stream_k; }

KACHEL_CONSTEXPR bool can_buffer_stores(const Config& c) {
  const ProblemTraits& traits = c.traits;
  return is_specialised(c) && is_half(c.c) && !splits_in_cluster(c) && c.unstable.k_groups == 1 &&
         !has_small_steps(traits) && traits.gated == is_gate(traits.activation) && traits.c_inputs <= 1 &&
         (traits.c_row_major || !(traits.experts || traits.gated || traits.c_has_descriptor));
}

KACHEL_CONSTEXPR ConfigError error_in_schedule(const Config& c) {
  const Config::Unstable& u = c.unstable;
  const bool irregular = c.traits.grouped || c.traits.experts;
  if (c.traits.grouped && c.persistent) return {"persistent", 1, "a grouped launch has a block for each tile"};
  if (c.traits.grouped && has_descriptors(c)) return {"grouped", 1, "a grouped launch has no room for descriptors"};
  if (c.traits.routing == Routing::by_id && c.persistent) {
    return {"persistent", 1, "a few tokens, which are not sorted, have a block for each tile"};
  }
  if (has_small_steps(c.traits) && (c.persistent || u.stream_k)) {
    return {c.persistent ? "persistent" : "unstable.stream_k", 1, "a product with a norm or a cache needs 0"};
  }
  if (irregular && u.stream_k) return {"unstable.stream_k", 1, "a grouped launch splits K only in a cluster"};
  if ((irregular && !c.pad_m) || (c.traits.grouped && !(c.pad_n && c.pad_k))) {
    return {"a pad", 0, "a grouped launch guards every edge that differs between its groups"};
  }
  if (c.persistent && c.split_k > 1) return {"split_k", c.split_k, "a persistent kernel does not split K evenly"};
  if (u.store_buffers > 0 && !can_buffer_stores(c)) {
    return {"unstable.store_buffers", u.store_buffers,
            "it needs the specialised loop, a plain 16-bit c, and no sum over k groups or a cluster"};
  }
  if (u.store_buffers > 0 && !c.traits.c_row_major && c.tile.m < 64) {
    return {"tile.m", c.tile.m, "TMA stores along M need 64 or more"};
  }
  if (u.ping_pong && !(c.persistent && u.store_buffers > 0 && !u.stream_k)) {
    return {"unstable.ping_pong", 1, "it needs a persistent kernel with store buffers and no stream-K"};
  }
  return {};
}

KACHEL_CONSTEXPR ConfigError error_in_segments(const Config& c) {
  const Config::Unstable& u = c.unstable;
  if (u.serial_segments && (!is_specialised(c) || u.ping_pong || c.split_k > 1)) {
    return {"unstable.serial_segments", 1, "it needs the specialised loop, no ping-pong and no split_k"};
  }
  if (u.segments == 1) return {};
  if (u.stream_k || c.traits.grouped || !(u.serial_segments ? u.segments > 0 : u.segments == c.split_k)) {
    return {"unstable.segments", u.segments,
            "it needs a split_k of as many or serial segments, and neither stream-K nor a grouped launch"};
  }
  if (kSegmentUnit % c.tile.k != 0) return {"tile.k", c.tile.k, "with segments it must divide 256"};
  return {};
}

KACHEL_CONSTEXPR ConfigError error_in_switches(const Config& c) {
  ConfigError error = error_in_feeds(c);
  if (!error.found()) error = error_in_schedule(c);
  return error.found() ? error : error_in_segments(c);
}

KACHEL_CONSTEXPR ConfigError error_in_resources(const Config& c) {
  const Threads threads = threads_of(c);
  if (threads.all > 1024) return {"the number of threads", threads.all, "a block has 1024 at most: lower wave_groups"};
  if (threads.needed_registers > threads.consumer_registers && (is_specialised(c) || !c.unstable.may_spill)) {
    return {"the number of registers a thread", threads.needed_registers,
            "fewer are free: use a smaller tile, fewer stages or other wave_groups", true};
  }
  // ptxas holds a single instruction to the registers that a thread starts with, whatever it claims later.
  constexpr int kBesideTheSums = 32;
  const int for_one_wgmma = is_specialised(c) ? instruction_of(c).c().elements() + kBesideTheSums : 0;
  if (for_one_wgmma > threads.registers) {
    return {"the number of registers for one wgmma", for_one_wgmma,
            "a thread starts with fewer: use a smaller tile.m, or fewer wave_groups or blocks", true};
  }
  const int shared_bytes = shared_plan_of(c).bytes;
  if (shared_bytes > traits_of(c.arch).shared_bytes) {
    return {"the shared memory in bytes", shared_bytes, "a block has less: use a smaller tile or fewer stages", true};
  }
  return {};
}

/// Each check may rely on those before it. Without transpose_c, what it says of M holds for N, and the other way round.
KACHEL_CONSTEXPR ConfigError find_error(const Config& config) {
  const Config c = oriented(config);
  ConfigError error = error_in_types(config);
  if (!error.found()) error = error_in_ranges(c);
  if (!error.found()) error = error_in_tile(c);
  if (!error.found()) error = error_in_switches(c);
  if (!error.found()) error = error_in_resources(c);
  return error;
}

// C++20's static_assert takes only a literal, so the reason goes into the name of a type that is never defined.
#if defined(__NVCC__) || defined(__CUDACC_RTC__)

/// These compilers print an array letter by letter, and a pointer to a literal as text.
template <ConfigError Reason>
struct InvalidConfig;

template <class Undefined>
struct Refusal {
  Undefined reason;
};

/// Anywhere but in a requires expression, their first error would be that such a pointer is no template argument.
template <Config C>
inline constexpr bool kIsRefused = requires { sizeof(Refusal<InvalidConfig<find_error(C)>>); };

#else

/// Holds a string as a template argument, which g++ prints as text.
struct Text {
  char is[128] = {};

  KACHEL_CONSTEXPR explicit Text(const char* text) {
    for (int i = 0; text[i] != 0 && i + 1 < static_cast<int>(sizeof(is)); ++i) is[i] = text[i];
  }
};

template <Text Subject, int Value, Text Rule>
struct InvalidConfig;

template <Config C>
inline constexpr bool kIsRefused =
    sizeof(InvalidConfig<Text(find_error(C).subject), find_error(C).value, Text(find_error(C).rule)>) != 0;

#endif

template <Config C>
KACHEL_CONSTEXPR bool check_config() {
  constexpr bool kValid = !find_error(C).found();
  if constexpr (!kValid) static_assert(kIsRefused<C>);
  return kValid;
}

}  // namespace kachel::detail
