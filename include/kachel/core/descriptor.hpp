// A descriptor maps the places of a batch of matrices to the elements of a tensor in global memory. TensorDescriptor
// builds one on the host by a chain of transforms, which always comes down to the same form:
//
// - Each of the three axes (batch, row, column) is a mixed-radix number. Those digits are the merged dimensions.
// - The offset is a linear function of the digits. That covers unmerge, embed, slice, swap and replicate.
// - So is each guard, which is a padded coordinate that must lie in a range.
// - So is the index into a gather's table, whose entry adds to the offset.
//
// An element's terms are therefore the sum of its row's and its column's, and a step changes them by additions.
#pragma once

#include "kachel/core/distribution.hpp"

namespace kachel {

/// The part of a descriptor that a kernel is compiled for. Extents, strides and tables are run-time values.
struct DescriptorForm {
  detail::u8 batch_digits = 0;
  detail::u8 row_digits = 1;
  detail::u8 col_digits = 1;
  detail::u8 guards = 0;
  bool gathers = false;
  Axis gathered_axis = Axis::row;

  bool operator==(const DescriptorForm&) const = default;
};

namespace detail {

inline constexpr int kMaxDigits = 12;
inline constexpr int kMaxGuards = 3;

/// Divides by a positive run-time value with a multiplication and a shift.
struct Divisor {
  int value = 1;
  u32 multiplier = 1U << 31;
  int shift = 0;

  static KACHEL_CONSTEXPR Divisor of(int value) {
    int shift = 0;
    while ((i64{1} << shift) < value) ++shift;
    return {value, static_cast<u32>(ceil_div<u64>(u64{1} << (31 + shift), value)), shift};
  }

  /// Rounds down, also for a negative number.
  KACHEL_CONSTEXPR int quotient(int number) const {
    const auto sign = static_cast<u32>(number >> 31);
    const u32 doubled = (static_cast<u32>(number) ^ sign) << 1;
    return static_cast<int>((static_cast<u32>(static_cast<u64>(doubled) * multiplier >> 32) >> shift) ^ sign);
  }
};

/// The values of a descriptor's linear functions at a place, or what one step adds to them. They have no sign, as they
/// may wrap around outside the matrix.
struct Terms {
  u64 offset = 0;
  u32 guards[kMaxGuards] = {};
  u32 entry = 0;

  KACHEL_CONSTEXPR void add(const Terms& step, int count) {
    offset += step.offset * static_cast<u64>(static_cast<i64>(count));
    KACHEL_UNROLL
    for (int i = 0; i < kMaxGuards; ++i) guards[i] += step.guards[i] * static_cast<u32>(count);
    entry += step.entry * static_cast<u32>(count);
  }

  bool operator==(const Terms&) const = default;
};

struct DescriptorDigit {
  Terms step = {};
  Divisor extent = {};
};

/// An entry from 0 to `limit` - 1 adds so many strides to the offset. Any other stands for padding.
struct GatherTable {
  const int* entries = nullptr;
  i64 stride = 0;
  int size = 0;
  int limit = 0;
};

/// A place along one axis that has so many digits, the fastest first. The slowest has no bound, so it is not kept.
template <int Digits>
struct Cursor {
  Terms terms = {};
  u32 digits[Digits > 1 ? Digits - 1 : 1] = {};

  static KACHEL_CONSTEXPR Cursor at(const DescriptorDigit* axis, int index) {
    Cursor cursor;
    KACHEL_UNROLL
    for (int i = 0; i + 1 < Digits; ++i) {
      const int rest = axis[i].extent.quotient(index);
      cursor.digits[i] = static_cast<u32>(index) - static_cast<u32>(rest) * static_cast<u32>(axis[i].extent.value);
      cursor.terms.add(axis[i].step, static_cast<int>(cursor.digits[i]));
      index = rest;
    }
    if constexpr (Digits > 0) cursor.terms.add(axis[Digits - 1].step, index);
    return cursor;
  }

  /// Adds another place, digit by digit with carries. In a loop, all but the additions is invariant.
  KACHEL_CONSTEXPR void advance(const DescriptorDigit* axis, const Cursor& by) {
    terms.add(by.terms, 1);
    bool carries = false;
    KACHEL_UNROLL
    for (int i = 0; i + 1 < Digits; ++i) {
      const auto extent = static_cast<u32>(axis[i].extent.value);
      digits[i] += by.digits[i] + (carries ? 1 : 0);
      carries = digits[i] >= extent;
      if (!carries) continue;
      Terms carry = axis[i + 1].step;
      carry.add(axis[i].step, -axis[i].extent.value);
      digits[i] -= extent;
      terms.add(carry, 1);
    }
  }
};

}  // namespace detail

/// A kernel takes it as an argument, and reads or writes through a DescriptorView. Only the shape is public.
struct Descriptor {
  int batches = 1;
  int rows = 0;
  int cols = 0;
  int guard_limits[detail::kMaxGuards] = {};
  void* data = nullptr;
  detail::Terms origin = {};
  detail::GatherTable table = {};
  detail::DescriptorDigit digits[detail::kMaxDigits] = {};  ///< The columns' come first, and the batch's last.
};

}  // namespace kachel
