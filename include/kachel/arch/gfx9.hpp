// These are the instructions of CDNA 3 and 4 (gfx942 and gfx950), whose waves have 64 lanes.
#pragma once

#include "kachel/arch/amd.hpp"

namespace kachel::detail::arch {

// ---- Loads that bypass the registers

/// Lane l's bytes, or zeros unless it is valid, go to lane 0's `to` + l * Bytes. Bytes is 4, or on gfx950 also 16.
/// It is assembly because the compiler would wait for its own such loads before every read of shared memory.
template <int Bytes>
KACHEL_DEVICE void load_to_shared(SharedAddress to, BufferAddress from, bool valid) {
  const auto start = reinterpret_cast<u64>(from.start);
  const auto scalar = [](u64 word) KACHEL_INLINE_LAMBDA -> u32 {
    return __builtin_amdgcn_readfirstlane(static_cast<int>(word));
  };
  const helper::Vector<u32, 4> buffer{scalar(start), scalar(start >> 32) & 0xffffU, BufferAddress::kReach,
                                      helper::kBufferFlags};
  // A load may read a scalar register only five wait states after a vector instruction has written it.
#define KACHEL_LOAD_TO_SHARED(width)                                                                            \
  asm volatile("s_nop 4\nbuffer_load_" width " %0, %1, 0 offen lds" ::"v"(helper::checked_offset(from, valid)), \
               "s"(buffer), "{m0}"(scalar(to.value))                                                            \
               : "memory")
  if constexpr (Bytes == 16) {
    KACHEL_LOAD_TO_SHARED("dwordx4");
  } else {
    KACHEL_LOAD_TO_SHARED("dword");
  }
#undef KACHEL_LOAD_TO_SHARED
}

/// A wave's loads from global memory end in order. Waits until at most its newest InFlight, up to 63, are unfinished.
template <int InFlight>
KACHEL_DEVICE void wait_loads() {
  constexpr int kOnlyLoads = 0x0f70;
  // The compiler cannot drop assembly. It must also be told of a wait for all loads, or it would add more.
  asm volatile("s_waitcnt vmcnt(%0)" ::"n"(InFlight) : "memory");
  if constexpr (InFlight == 0) __builtin_amdgcn_s_waitcnt(kOnlyLoads);
}

/// Only gfx950 has it. Each 16 lanes address a block of 16 columns, and lane l gets column l. With 16 bits it has 4
/// lines, and lane l addresses line l / 4 from column 4 (l % 4). With 8 bits it has 8, and lane l addresses line l / 2
/// from column 8 (l % 2).
template <int Bits>
KACHEL_DEVICE Packet<8> load_transposed(SharedAddress address) {
  // The arguments depend on Bits so that clang 19, which lacks these builtins, does not look for them for gfx942.
  if constexpr (Bits == 16) {
    return helper::as_packet(
        __builtin_amdgcn_ds_read_tr16_b64_v4i16(helper::pointer_to<helper::Vector<short, Bits / 4>>(address)));
  } else {
    return helper::as_packet(
        __builtin_amdgcn_ds_read_tr8_b64_v2i32(helper::pointer_to<helper::Vector<int, Bits / 4>>(address)));
  }
}

// ---- Matrix cores

// `small` and `large` are a builtin's name up to its type, for sides of 16 and of 32.
#define KACHEL_MFMA(small, large, type, Left, Right, ...)                                                  \
  const auto left = helper::gathered<Left>(a);                                                             \
  const auto right = helper::gathered<Right>(b);                                                           \
  if constexpr (F.side == 16) sums = __builtin_amdgcn_##small##type(left, right, sums, __VA_ARGS__, 0, 0); \
  if constexpr (F.side == 32) sums = __builtin_amdgcn_##large##type(left, right, sums, __VA_ARGS__, 0, 0)

#define KACHEL_MFMA_OF_BYTES(small, large, ...)       \
  if constexpr (kE4m3A && kE4m3B) {                   \
    KACHEL_MFMA(small, large, _fp8_fp8, __VA_ARGS__); \
  } else if constexpr (kE4m3A) {                      \
    KACHEL_MFMA(small, large, _fp8_bf8, __VA_ARGS__); \
  } else if constexpr (kE4m3B) {                      \
    KACHEL_MFMA(small, large, _bf8_fp8, __VA_ARGS__); \
  } else {                                            \
    KACHEL_MFMA(small, large, _bf8_bf8, __VA_ARGS__); \
  }

/// Issues one MFMA or SMFMAC: c += a x b. Lane l holds row l % side of a and of b, and range l / side of their K. Of a
/// sparse a it holds the two kept values of every four, and `places` has a nibble for each such four, as for mma.sp.
/// The 8-bit floats are FNUZ on gfx942 and OCP on gfx950.
template <WaveMmaForm F, class Sum, class Word>
KACHEL_DEVICE void wave_mma(Sum* c, const Word* a, const Word* b, [[maybe_unused]] u32 places) {
  using Halves4 = helper::Vector<Conditional<F.a == Type::fp16, _Float16, short>, 4>;
  using Halves8 = helper::Vector<Conditional<F.a == Type::fp16, _Float16, Conditional<F.sparse, short, __bf16>>, 8>;
  using Words2 = helper::Vector<int, 2>;
  using Words4 = helper::Vector<int, 4>;
  constexpr bool kE4m3A = format_of(F.a).exponent_bits == 4;
  constexpr bool kE4m3B = format_of(F.b).exponent_bits == 4;
  constexpr bool kWide = F.side * F.k * bits_of(F.a) / 64 == 128;  // gfx950's shapes take 16 bytes a lane.
  auto sums = helper::gathered<helper::Vector<Conditional<F.a == Type::int8, int, float>, F.side * F.side / 64>>(c);
  if constexpr (F.sparse && F.a == Type::fp16) {
    KACHEL_MFMA(smfmac_f32_16x16x32, smfmac_f32_32x32x16, _f16, Halves4, Halves8, places);
  } else if constexpr (F.sparse && F.a == Type::bf16) {
    KACHEL_MFMA(smfmac_f32_16x16x32, smfmac_f32_32x32x16, _bf16, Halves4, Halves8, places);
  } else if constexpr (F.sparse && F.a == Type::int8) {
    KACHEL_MFMA(smfmac_i32_16x16x64, smfmac_i32_32x32x32, _i8, Words2, Words4, places);
  } else if constexpr (F.sparse) {
    KACHEL_MFMA_OF_BYTES(smfmac_f32_16x16x64, smfmac_f32_32x32x32, Words2, Words4, places)
  } else if constexpr (F.a == Type::fp32) {
    KACHEL_MFMA(mfma_f32_16x16x4, mfma_f32_32x32x2, f32, float, float, 0);
  } else if constexpr (F.a == Type::fp16 && kWide) {
    KACHEL_MFMA(mfma_f32_16x16x32, mfma_f32_32x32x16, _f16, Halves8, Halves8, 0);
  } else if constexpr (F.a == Type::fp16) {
    KACHEL_MFMA(mfma_f32_16x16x16, mfma_f32_32x32x8, f16, Halves4, Halves4, 0);
  } else if constexpr (F.a == Type::bf16 && kWide) {
    KACHEL_MFMA(mfma_f32_16x16x32, mfma_f32_32x32x16, _bf16, Halves8, Halves8, 0);
  } else if constexpr (F.a == Type::bf16) {
    KACHEL_MFMA(mfma_f32_16x16x16, mfma_f32_32x32x8, bf16_1k, Halves4, Halves4, 0);
  } else if constexpr (F.a == Type::int8 && kWide) {
    KACHEL_MFMA(mfma_i32_16x16x64, mfma_i32_32x32x32, _i8, Words4, Words4, 0);
  } else if constexpr (F.a == Type::int8) {
    KACHEL_MFMA(mfma_i32_16x16x32, mfma_i32_32x32x16, _i8, long, long, 0);
  } else {
    KACHEL_MFMA_OF_BYTES(mfma_f32_16x16x32, mfma_f32_32x32x16, long, long, 0)
  }
  __builtin_memcpy(c, &sums, sizeof sums);
}

#undef KACHEL_MFMA_OF_BYTES
#undef KACHEL_MFMA

}  // namespace kachel::detail::arch
