// These are the instructions of RDNA 4 (gfx1201), whose waves have 32 lanes.
#pragma once

#include "kachel/arch/amd.hpp"

namespace kachel::detail::arch {

KACHEL_MISSING(load_to_shared)
KACHEL_MISSING(wait_loads)

/// Each 16 lanes address a block of 8 lines by 16 columns, 8 elements a lane, and lane l gets column l. Of 16 bits,
/// lane l addresses line l % 8 from column 8 (l / 8). Of 8 bits it is line l % 4 + 4 (l / 8) from column 8 (l / 4 % 2).
/// No lane may sit it out, so one that is not valid addresses zeros.
template <int Bits>
KACHEL_DEVICE Packet<Bits> load_transposed(const char* address, bool valid) {
  static const __attribute__((device)) helper::Vector<u32, 4> zeros = {};
  const void* from = valid ? static_cast<const void*>(address) : &zeros;
  if constexpr (Bits == 16) {
    return helper::as_packet(
        __builtin_amdgcn_global_load_tr_b128_v8i16(helper::pointer_to<helper::Vector<short, 8>>(from)));
  } else {
    return helper::as_packet(
        __builtin_amdgcn_global_load_tr_b64_v2i32(helper::pointer_to<helper::Vector<int, 2>>(from)));
  }
}

#define KACHEL_WMMA(type)                                                                                  \
  if constexpr (F.sparse) {                                                                                \
    sums = __builtin_amdgcn_swmmac_f32_16x16x32_##type##_w32(left, right, sums, static_cast<int>(places)); \
  } else {                                                                                                 \
    sums = __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32_gfx12(left, right, sums);                       \
  }

/// Issues one WMMA or SWMMAC of 16 x 16: c += a x b. Lane l holds row l % 16 of a and of b, and the same half of K of
/// each. A sparse a is as on gfx9.
template <WaveMmaForm F, class Sum>
KACHEL_DEVICE void wave_mma(Sum* c, const u32* a, const u32* b, [[maybe_unused]] u32 places) {
  static_assert(F.side == 16 && F.a != Type::fp32, "WMMA has a side of 16, and no fp32");
  using Element = Conditional<F.a == Type::fp16, _Float16, Conditional<F.a == Type::bf16, short, int>>;
  constexpr int kElements = is_half(F.a) ? 8 : 2;
  const auto left = helper::gathered<helper::Vector<Element, kElements>>(a);
  const auto right = helper::gathered<helper::Vector<Element, (F.sparse ? 2 : 1) * kElements>>(b);
  auto sums = helper::gathered<helper::Vector<Conditional<F.a == Type::int8, int, float>, 8>>(c);
  if constexpr (F.a == Type::int8 && F.sparse) {
    sums = __builtin_amdgcn_swmmac_i32_16x16x32_iu8_w32(true, left, true, right, sums, static_cast<int>(places), false);
  } else if constexpr (F.a == Type::int8) {
    sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, left, true, right, sums, false);
  } else if constexpr (F.a == Type::fp16) {
    KACHEL_WMMA(f16)
  } else if constexpr (F.a == Type::bf16) {
    KACHEL_WMMA(bf16)
  } else if constexpr (F.a == Type::fp8 && F.b == Type::fp8) {
    KACHEL_WMMA(fp8_fp8)
  } else if constexpr (F.a == Type::fp8) {
    KACHEL_WMMA(fp8_bf8)
  } else if constexpr (F.b == Type::fp8) {
    KACHEL_WMMA(bf8_fp8)
  } else {
    KACHEL_WMMA(bf8_bf8)
  }
  __builtin_memcpy(c, &sums, sizeof sums);
}

#undef KACHEL_WMMA

}  // namespace kachel::detail::arch
