// Inline assembly cannot loop over operands, so macros spell out the N / 2 accumulators of each wgmma m64nN.
#pragma once

#include "kachel/arch/sm90.hpp"

// clang-format off
// KACHEL_SUMS_N(F) applies F to the index of each accumulator but the first.
#define KACHEL_SUMS_8(F) F(1) F(2) F(3)
#define KACHEL_SUMS_16(F) KACHEL_SUMS_8(F) F(4) F(5) F(6) F(7)
#define KACHEL_SUMS_32(F) KACHEL_SUMS_16(F) F(8) F(9) F(10) F(11) F(12) F(13) F(14) F(15)
#define KACHEL_SUMS_48(F) KACHEL_SUMS_32(F) F(16) F(17) F(18) F(19) F(20) F(21) F(22) F(23)
#define KACHEL_SUMS_64(F) KACHEL_SUMS_48(F) F(24) F(25) F(26) F(27) F(28) F(29) F(30) F(31)
#define KACHEL_SUMS_80(F) KACHEL_SUMS_64(F) F(32) F(33) F(34) F(35) F(36) F(37) F(38) F(39)
#define KACHEL_SUMS_96(F) KACHEL_SUMS_80(F) F(40) F(41) F(42) F(43) F(44) F(45) F(46) F(47)
#define KACHEL_SUMS_112(F) KACHEL_SUMS_96(F) F(48) F(49) F(50) F(51) F(52) F(53) F(54) F(55)
#define KACHEL_SUMS_128(F) KACHEL_SUMS_112(F) F(56) F(57) F(58) F(59) F(60) F(61) F(62) F(63)
#define KACHEL_SUMS_144(F) KACHEL_SUMS_128(F) F(64) F(65) F(66) F(67) F(68) F(69) F(70) F(71)
#define KACHEL_SUMS_160(F) KACHEL_SUMS_144(F) F(72) F(73) F(74) F(75) F(76) F(77) F(78) F(79)
#define KACHEL_SUMS_176(F) KACHEL_SUMS_160(F) F(80) F(81) F(82) F(83) F(84) F(85) F(86) F(87)
#define KACHEL_SUMS_192(F) KACHEL_SUMS_176(F) F(88) F(89) F(90) F(91) F(92) F(93) F(94) F(95)
#define KACHEL_SUMS_208(F) KACHEL_SUMS_192(F) F(96) F(97) F(98) F(99) F(100) F(101) F(102) F(103)
#define KACHEL_SUMS_224(F) KACHEL_SUMS_208(F) F(104) F(105) F(106) F(107) F(108) F(109) F(110) F(111)
#define KACHEL_SUMS_240(F) KACHEL_SUMS_224(F) F(112) F(113) F(114) F(115) F(116) F(117) F(118) F(119)
#define KACHEL_SUMS_256(F) KACHEL_SUMS_240(F) F(120) F(121) F(122) F(123) F(124) F(125) F(126) F(127)
#define KACHEL_SUM_NAME(i) ", %" #i
#define KACHEL_FLOAT_SUM(i) , "+f"(c[i])
#define KACHEL_INT_SUM(i) , "+r"(c[i])

// `variant` goes before ".sync" and `kind` after the width. Operand i0 is the flag, i1 is B, and the others follow.
#define KACHEL_WGMMA(n, i0, first, others, variant, kind, sources, ...)                                             \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #i0 ", 0;"                                                         \
               "wgmma.mma_async" variant ".sync.aligned.m64n" #n kind                                               \
               " {%0" KACHEL_SUMS_##n(KACHEL_SUM_NAME) "}, " sources ";}"                                           \
               : first(c[0]) KACHEL_SUMS_##n(others)                                                                \
               : "r"(add ? 1 : 0), "l"(b), __VA_ARGS__);

#define KACHEL_WGMMA_FLOAT(n, i0, ...) KACHEL_WGMMA(n, i0, "+f", KACHEL_FLOAT_SUM, __VA_ARGS__)

#define KACHEL_WGMMA_HALF(n, i0, variant, depth, ...)                                                               \
  if constexpr (F.a == Type::fp16) {                                                                                \
    KACHEL_WGMMA_FLOAT(n, i0, variant, depth ".f32.f16.f16", __VA_ARGS__)                                           \
  } else {                                                                                                          \
    KACHEL_WGMMA_FLOAT(n, i0, variant, depth ".f32.bf16.bf16", __VA_ARGS__)                                         \
  }

// Every statement here costs each kernel time to parse, so operands i2 to i5 fill in the digits of e4m3 and e5m2.
#define KACHEL_WGMMA_FP8(n, i0, i2, i3, i4, i5, variant, depth, sources, ...)                                       \
  KACHEL_WGMMA_FLOAT(n, i0, variant, depth ".f32.e%" #i2 "m%" #i3 ".e%" #i4 "m%" #i5, sources ", p, 1, 1",          \
                     "n"(kExponentBits<F.a>), "n"(7 - kExponentBits<F.a>),                                          \
                     "n"(kExponentBits<F.b>), "n"(7 - kExponentBits<F.b>), __VA_ARGS__)

#define KACHEL_A_NAMES(i, j, k, l) "{%" #i ", %" #j ", %" #k ", %" #l "}"
#define KACHEL_A_REGISTERS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#define KACHEL_A_BITS(i) "r"(bit_cast<u32>(a[i]))

// i0 to i9 are the numbers of the operands that follow the accumulators.
#define KACHEL_WGMMA_WIDTH(n, i0, i1, i2, i3, i4, i5, i6, i7, i8, i9)                                               \
  template <WgmmaForm F, class Sum>                                                                                 \
  KACHEL_DEVICE void wgmma(Constant<n>, Sum* c, const u32* a, u64 b, bool add, [[maybe_unused]] u32 metadata) {     \
    static_assert(is_half(F.a) || (bits_of(F.a) == 8 && !F.sparse), "wgmma takes this A only from shared memory");  \
    if constexpr (F.sparse) {                                                                                       \
      KACHEL_WGMMA_HALF(n, i0, ".sp", "k32",                                                                        \
                        KACHEL_A_NAMES(i2, i3, i4, i5) ", %" #i1 ", %" #i6 ", %" #i7 ", p, 1, 1, 0",                \
                        KACHEL_A_REGISTERS, "r"(metadata), "n"(F.selector))                                         \
    } else if constexpr (is_half(F.a)) {                                                                            \
      KACHEL_WGMMA_HALF(n, i0, "", "k16", KACHEL_A_NAMES(i2, i3, i4, i5) ", %" #i1 ", p, 1, 1, %" #i6,              \
                        KACHEL_A_REGISTERS, "n"(F.b_mn_major ? 1 : 0))                                              \
    } else if constexpr (F.a == Type::int8) {                                                                       \
      KACHEL_WGMMA(n, i0, "+r", KACHEL_INT_SUM, "", "k32.s32.s8.s8", KACHEL_A_NAMES(i2, i3, i4, i5) ", %" #i1 ", p",\
                   KACHEL_A_REGISTERS)                                                                              \
    } else {                                                                                                        \
      KACHEL_WGMMA_FP8(n, i0, i2, i3, i4, i5, "", "k32", KACHEL_A_NAMES(i6, i7, i8, i9) ", %" #i1,                  \
                       KACHEL_A_REGISTERS)                                                                          \
    }                                                                                                               \
  }                                                                                                                 \
  template <WgmmaForm F>                                                                                            \
  KACHEL_DEVICE void wgmma(Constant<n>, float* c, const float* a, u64 b, bool add, u32 /*metadata*/) {              \
    KACHEL_WGMMA_FLOAT(n, i0, "", "k8.f32.tf32.tf32", KACHEL_A_NAMES(i2, i3, i4, i5) ", %" #i1 ", p, 1, 1",         \
                       KACHEL_A_BITS(0), KACHEL_A_BITS(1), KACHEL_A_BITS(2), KACHEL_A_BITS(3))                      \
  }                                                                                                                 \
  template <WgmmaForm F, class Sum>                                                                                 \
  KACHEL_DEVICE void wgmma(Constant<n>, Sum* c, u64 a, u64 b, bool add, [[maybe_unused]] u32 metadata) {            \
    static_assert(!F.sparse || is_fp8(F.a), "a sparse A in shared memory must be fp8 or bf8");                      \
    if constexpr (F.sparse) {                                                                                       \
      KACHEL_WGMMA_FP8(n, i0, i2, i3, i4, i5, ".sp", "k64", "%" #i6 ", %" #i1 ", %" #i7 ", 0",                      \
                       "l"(a), "r"(metadata))                                                                       \
    } else if constexpr (is_fp8(F.a)) {                                                                             \
      KACHEL_WGMMA_FP8(n, i0, i2, i3, i4, i5, "", "k32", "%" #i6 ", %" #i1, "l"(a))                                 \
    } else if constexpr (is_half(F.a)) {                                                                            \
      KACHEL_WGMMA_HALF(n, i0, "", "k16", "%" #i2 ", %" #i1 ", p, 1, 1, %" #i3 ", %" #i4,                           \
                        "l"(a), "n"(F.a_mn_major ? 1 : 0), "n"(F.b_mn_major ? 1 : 0))                               \
    } else if constexpr (F.a == Type::int8) {                                                                       \
      KACHEL_WGMMA(n, i0, "+r", KACHEL_INT_SUM, "", "k32.s32.s8.s8", "%" #i2 ", %" #i1 ", p", "l"(a))               \
    } else {                                                                                                        \
      KACHEL_WGMMA_FLOAT(n, i0, "", "k8.f32.tf32.tf32", "%" #i2 ", %" #i1 ", p, 1, 1", "l"(a))                      \
    }                                                                                                               \
  }
// clang-format on

namespace kachel::detail::arch {
namespace helper {

template <Type T>
inline constexpr int kExponentBits = format_of(T).exponent_bits;

KACHEL_WGMMA_WIDTH(8, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13)
KACHEL_WGMMA_WIDTH(16, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17)
KACHEL_WGMMA_WIDTH(32, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25)
KACHEL_WGMMA_WIDTH(48, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33)
KACHEL_WGMMA_WIDTH(64, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41)
KACHEL_WGMMA_WIDTH(80, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49)
KACHEL_WGMMA_WIDTH(96, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57)
KACHEL_WGMMA_WIDTH(112, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65)
KACHEL_WGMMA_WIDTH(128, 64, 65, 66, 67, 68, 69, 70, 71, 72, 73)
KACHEL_WGMMA_WIDTH(144, 72, 73, 74, 75, 76, 77, 78, 79, 80, 81)
KACHEL_WGMMA_WIDTH(160, 80, 81, 82, 83, 84, 85, 86, 87, 88, 89)
KACHEL_WGMMA_WIDTH(176, 88, 89, 90, 91, 92, 93, 94, 95, 96, 97)
KACHEL_WGMMA_WIDTH(192, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105)
KACHEL_WGMMA_WIDTH(208, 104, 105, 106, 107, 108, 109, 110, 111, 112, 113)
KACHEL_WGMMA_WIDTH(224, 112, 113, 114, 115, 116, 117, 118, 119, 120, 121)
KACHEL_WGMMA_WIDTH(240, 120, 121, 122, 123, 124, 125, 126, 127, 128, 129)
KACHEL_WGMMA_WIDTH(256, 128, 129, 130, 131, 132, 133, 134, 135, 136, 137)

}  // namespace helper

/// Starts c[0 .. n / 2) = a x b + (add ? c : 0), over 32 bytes of K. `b` is a shared-memory descriptor. `a` is one too
/// or, for types of 16 or 8 bits, four registers. The sums are floats, or for int8 the bits of an int32.
///
/// A sparse form goes over 64 bytes of a K-major B, and `a` has the kept half of A: in registers for 16-bit types, and
/// in shared memory for fp8 and bf8. `metadata` has a nibble for every four k, as for warp_sparse_mma. With 8-bit types
/// lane 4 g + q of a warp has the eight nibbles of row g + 8 (q % 2) from k = 32 (q / 2).
template <WgmmaForm F, class Sum, class A>
KACHEL_DEVICE void warpgroup_mma(Sum* c, A a, u64 b, bool add, u32 metadata = 0) {
  static_assert((is_half(F.a) && !F.sparse) || !(F.a_mn_major || F.b_mn_major),
                "only dense fp16 and bf16 can be MN-major");
  static_assert(is_fp8(F.a) ? is_fp8(F.b) : F.a == F.b && (is_half(F.a) || F.a == Type::int8 || F.a == Type::fp32),
                "wgmma does not multiply these types");
  static_assert(F.selector == 0 || (F.selector == 1 && F.sparse && is_half(F.a)),
                "the selector is 0, or for sparse fp16 and bf16 also 1");
  helper::wgmma<F>(Constant<F.n>{}, c, a, b, add, metadata);
}

}  // namespace kachel::detail::arch
