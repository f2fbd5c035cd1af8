// Device code takes these few things from here, because the standard library's headers cost NVRTC over a second for
// each kernel.
#pragma once

#if defined(__HIP__)
#define KACHEL_HIP 1
#elif defined(__CUDACC__) || defined(__CUDACC_RTC__) || defined(__CUDA__)
#define KACHEL_CUDA 1
#endif

#if defined(KACHEL_CUDA) || defined(KACHEL_HIP)
#define KACHEL_DEVICE __attribute__((device, always_inline)) inline
#define KACHEL_HOST_DEVICE __attribute__((host, device)) inline
#define KACHEL_CONSTEXPR __attribute__((host, device, always_inline)) constexpr
#define KACHEL_INLINE_LAMBDA __attribute__((always_inline))
#define KACHEL_UNROLL _Pragma("unroll")
#define KACHEL_NO_UNROLL _Pragma("unroll 1")
#else
#define KACHEL_DEVICE inline
#define KACHEL_HOST_DEVICE inline
#define KACHEL_CONSTEXPR constexpr
#define KACHEL_INLINE_LAMBDA
#define KACHEL_UNROLL
#define KACHEL_NO_UNROLL
#endif

namespace kachel {

using u32 = unsigned int;

/// `a` must not be negative. It does not overflow, however close `a` is to the top of its type.
template <class T>
KACHEL_CONSTEXPR T ceil_div(T a, T b) {
  return a / b + (a % b != 0 ? 1 : 0);
}

namespace detail {

using u8 = unsigned char;
using u16 = unsigned short;
using u64 = unsigned long long;
using i64 = long long;

template <class To, class From>
KACHEL_CONSTEXPR To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
KACHEL_CONSTEXPR T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
KACHEL_CONSTEXPR T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
KACHEL_CONSTEXPR T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

template <class T>
KACHEL_CONSTEXPR T common_divisor(T a, T b) {
  while (b != 0) {
    const T rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

KACHEL_CONSTEXPR bool is_power_of_two(i64 value) { return value > 0 && (value & (value - 1)) == 0; }

/// This integer is still a constant after it has been passed to a function.
template <int Value>
struct Constant {
  static constexpr int kValue = Value;
  KACHEL_CONSTEXPR operator int() const { return Value; }  // NOLINT(google-explicit-constructor)
};

/// Calls body(Constant<0>) up to body(Constant<Count - 1>). Each call is a template instance of its own, so prefer
/// a KACHEL_UNROLL loop wherever the index need not be a template argument.
template <int Count, int First = 0, class Body>
KACHEL_DEVICE void static_for(const Body& body) {
  if constexpr (First < Count) {
    body(Constant<First>{});
    static_for<Count, First + 1>(body);
  }
}

/// This is not constexpr, so a constant that reaches it fails to compile, and the error shows the line with the reason.
KACHEL_HOST_DEVICE void refuse(const char* /*reason*/) {}

template <bool Condition, class IfTrue, class IfFalse>
struct Choice {
  using Result = IfTrue;
};

template <class IfTrue, class IfFalse>
struct Choice<false, IfTrue, IfFalse> {
  using Result = IfFalse;
};

template <bool Condition, class IfTrue, class IfFalse>
using Conditional = typename Choice<Condition, IfTrue, IfFalse>::Result;

}  // namespace detail
}  // namespace kachel
