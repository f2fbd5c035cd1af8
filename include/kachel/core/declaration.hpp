// What a kernel's Arguments say about themselves, as plain data that the host reads and fills.
#pragma once

#include "kachel/core/distribution.hpp"
#include "kachel/core/hardware.hpp"

namespace kachel::detail {

/// These are the bytes of an InArray or an OutArray. Strides count elements.
struct ArrayFields {
  void* data = nullptr;
  i64 strides[kMaxMapRank] = {};
  int extents[kMaxMapRank] = {};
};

/// These are the bytes of an InMap or an OutMap.
struct MapFields {
  TensorMap map = {};
  int extents[kMaxMapRank] = {};
};

/// Describes one member of Arguments. It has no padding, so every compiler lays it out alike.
struct Declared {
  enum class Kind : u8 { unknown, array, map, signed_integer, unsigned_integer, real, flag };

  Kind kind = Kind::unknown;
  Type type = Type::fp32;
  bool written = false;
  bool buffered = false;
  int rank = 0;
  Axis contiguous = Axis::col;
  u8 vector_bytes = 0;
  u8 swizzle_bytes = 0;
  u8 number_bytes = 0;
  Coord box = {};  ///< This is the shape of a map's view in shared memory.
  int offset = 0;
};

template <class Member>
inline constexpr Declared kDeclared = {};
template <class Member>
  requires requires { Member::kDeclared; }
inline constexpr Declared kDeclared<Member> = Member::kDeclared;
template <>
inline constexpr Declared kDeclared<int> = {.kind = Declared::Kind::signed_integer, .number_bytes = 4};
template <>
inline constexpr Declared kDeclared<long> = {.kind = Declared::Kind::signed_integer, .number_bytes = 8};
template <>
inline constexpr Declared kDeclared<long long> = kDeclared<long>;
template <>
inline constexpr Declared kDeclared<u32> = {.kind = Declared::Kind::unsigned_integer, .number_bytes = 4};
template <>
inline constexpr Declared kDeclared<float> = {.kind = Declared::Kind::real, .number_bytes = 4};
template <>
inline constexpr Declared kDeclared<bool> = {.kind = Declared::Kind::flag, .number_bytes = 1};

/// This is the class's kSharedBytes, or 0 if it has none.
template <class Kernel>
inline constexpr int kSharedBytesOf = 0;
template <class Kernel>
  requires requires { Kernel::kSharedBytes; }
inline constexpr int kSharedBytesOf<Kernel> = Kernel::kSharedBytes;

/// Fails to compile for a class that cannot be launched.
template <class Kernel>
KACHEL_CONSTEXPR void check_kernel_class() {
  static_assert(Kernel::kThreads >= 1 && Kernel::kThreads <= 1024, "a kernel's kThreads must be from 1 to 1024");
  static_assert(Kernel::kBlocksPerSm >= 1, "a kernel's kBlocksPerSm must be at least 1");
  static_assert(__is_trivially_copyable(typename Kernel::Arguments),
                "a kernel's Arguments must be trivially copyable: pass a Buffer's data(), not the Buffer");
}

/// A kernel that is compiled at run time has this among its constants. The host finds it in the binary by its mark,
/// which works for every compiler and needs no GPU.
struct Declaration {
  static constexpr int kMostMembers = 32;
  static constexpr int kMostBytes = 4096;  ///< Every GPU takes a parameter of this size.

  u64 mark[2] = {0x3b7a6d1c9e5f4082, 0xc4d1087fa2e9b365};
  int threads = 0;
  int blocks_per_sm = 0;
  int shared_bytes = 0;
  int count = 0;
  Declared members[kMostMembers] = {};
};

template <class Member>
KACHEL_CONSTEXPR Declared declared_at(int offset) {
  Declared declared = kDeclared<Member>;
  declared.offset = offset;
  return declared;
}

template <class Kernel, class... Members>
KACHEL_CONSTEXPR Declaration declaration_of(const Members&... members) {
  check_kernel_class<Kernel>();
  static_assert(
      sizeof...(Members) <= Declaration::kMostMembers && sizeof(typename Kernel::Arguments) <= Declaration::kMostBytes,
      "a kernel's Arguments may have up to 32 members, of 4096 bytes in all");
  return {.threads = Kernel::kThreads,
          .blocks_per_sm = Kernel::kBlocksPerSm,
          .shared_bytes = kSharedBytesOf<Kernel>,
          .count = sizeof...(Members),
          .members = {members...}};
}

}  // namespace kachel::detail

#if defined(KACHEL_CUDA) || defined(KACHEL_HIP)
#define KACHEL_KEPT_CONSTANT extern "C" __attribute__((device, used)) constexpr
#else
#define KACHEL_KEPT_CONSTANT extern "C" __attribute__((visibility("default"))) constexpr
#endif

#if defined(__CUDACC_RTC__)
#define KACHEL_OFFSET_OF(Class, member) __INTADDR__(&static_cast<Class*>(nullptr)->member)
#else
#define KACHEL_OFFSET_OF(Class, member) __builtin_offsetof(Class, member)
#endif
