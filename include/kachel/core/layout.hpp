// Layouts map coordinates to offsets in memory. Each is a constexpr value, built from a line of elements by a chain of
// transforms:
//
//   Layout::linear(16 * 64).swizzle(0, 3, 3, 3).unmerge(0, 64)   // 16 rows of 64, XOR-swizzled
#pragma once

#include "kachel/core/base.hpp"

namespace kachel {
namespace detail {

inline constexpr int kMaxLayoutRank = 4;

struct Transform {
  enum class Kind : u8 { embed, merge, swap, pad, slice, replicate, swizzle };

  Kind kind = Kind::embed;
  int dim = 0;
  int first = 0;  ///< undo() shows what these two mean for each kind.
  int second = 0;
};

struct Dimension {
  int extent = 0;
  /// Aligned runs of this many coordinates lie side by side in memory, and start at a multiple of their length.
  int run = 0;
  /// A move by a multiple of this changes the offset by the same amount from wherever it starts. That is what lets a
  /// thread work out one address and reach its other elements by constants.
  int period = 0;
};

}  // namespace detail

struct Layout {
  static constexpr int kMaxTransforms = 8;

  int size = 0;  ///< The layout spans this many elements of memory.
  int rank = 0;
  detail::Dimension dims[detail::kMaxLayoutRank] = {};
  bool padded = false;
  int depth = 0;
  detail::Transform transforms[kMaxTransforms] = {};  ///< The one nearest to memory comes first.

  static KACHEL_CONSTEXPR Layout linear(int size) {
    Layout line;
    line.size = size;
    line.insert(0, {size, 1 << 30, 1});
    return line;
  }

  static KACHEL_CONSTEXPR Layout strided(int rows, int cols, int row_stride, int col_stride = 1) {
    return linear((rows - 1) * row_stride + (cols - 1) * col_stride + 1).embed(0, rows, row_stride, cols, col_stride);
  }

  /// Puts two dimensions in place of one, whose coordinate is then outer * outer_stride + inner * inner_stride.
  KACHEL_CONSTEXPR Layout embed(int dim, int outer, int outer_stride, int inner, int inner_stride) const {
    const detail::Dimension old = dims[dim];
    if ((outer - 1) * outer_stride + (inner - 1) * inner_stride >= old.extent) {
      detail::refuse("embed or unmerge reaches past the end of the dimension");
    }
    const auto derived = [&old](int extent, int stride, int other_stride) {
      return detail::Dimension{extent, stride == 1 ? detail::common_divisor(old.run, other_stride) : 1,
                               old.period / detail::common_divisor(old.period, stride)};
    };
    Layout result = with({Kind::embed, dim, outer_stride, inner_stride});
    result.dims[dim] = derived(outer, outer_stride, inner_stride);
    result.insert(dim + 1, derived(inner, inner_stride, outer_stride));
    return result;
  }

  /// Splits a dimension into pieces of `inner`.
  KACHEL_CONSTEXPR Layout unmerge(int dim, int inner) const {
    if (dims[dim].extent % inner != 0) detail::refuse("unmerge needs an inner extent that divides the dimension");
    return embed(dim, dims[dim].extent / inner, inner, inner, 1);
  }

  /// Joins dimensions dim and dim + 1, the second the faster.
  KACHEL_CONSTEXPR Layout merge(int dim) const {
    const detail::Dimension outer = dims[dim];
    const detail::Dimension inner = dims[dim + 1];
    Layout result = with({Kind::merge, dim, inner.extent});
    if (dim + 1 >= rank) detail::refuse("merge needs a dimension after this one");
    result.dims[dim] = {outer.extent * inner.extent, detail::common_divisor(inner.run, inner.extent),
                        outer.period * inner.extent};
    for (int i = dim + 1; i + 1 < detail::kMaxLayoutRank; ++i) result.dims[i] = dims[i + 1];
    --result.rank;
    return result;
  }

  /// Undoes the last transform if that is the same swap, so that a layout at its limit can still be transposed.
  KACHEL_CONSTEXPR Layout swap(int dim, int other) const {
    if (other < 0 || other >= rank) detail::refuse("the layout has no such dimension");
    const detail::Transform last = transforms[detail::greater(depth - 1, 0)];
    const bool undoes = last.kind == Kind::swap && last.dim == dim && last.first == other;
    Layout result = undoes ? *this : with({Kind::swap, dim, other});
    if (undoes) result.transforms[--result.depth] = {};
    result.dims[dim] = dims[other];
    result.dims[other] = dims[dim];
    return result;
  }

  /// Adds coordinates at both ends that have no memory. They read as zero, and writes to them are dropped.
  KACHEL_CONSTEXPR Layout pad(int dim, int before, int after) const {
    Layout result = with({Kind::pad, dim, before, dims[dim].extent});
    result.dims[dim].extent += before + after;
    result.dims[dim].run = detail::common_divisor(dims[dim].run, detail::common_divisor(before, dims[dim].extent));
    result.padded = true;
    return result;
  }

  KACHEL_CONSTEXPR Layout slice(int dim, int begin, int extent) const {
    if (begin < 0 || begin + extent > dims[dim].extent) detail::refuse("slice reaches outside the dimension");
    Layout result = with({Kind::slice, dim, begin});
    result.dims[dim].extent = extent;
    result.dims[dim].run = detail::common_divisor(dims[dim].run, begin);
    return result;
  }

  /// Inserts a dimension along which every coordinate means the same element.
  KACHEL_CONSTEXPR Layout replicate(int dim, int extent) const {
    Layout result = with({Kind::replicate, dim});
    result.insert(dim, {extent, 1, 1});
    return result;
  }

  /// XORs `bits` bits of the coordinate, from bit `base` up, with those that lie `shift` places higher.
  KACHEL_CONSTEXPR Layout swizzle(int dim, int bits, int base, int shift) const {
    if (shift < bits || dims[dim].extent % (1 << (base + bits)) != 0) {
      detail::refuse("swizzle needs shift >= bits, and a dimension that is a multiple of 2^(base + bits)");
    }
    const int span = 1 << (base + bits + shift);
    Layout result = with({Kind::swizzle, dim, shift, ((1 << bits) - 1) << base});
    result.dims[dim].run = detail::common_divisor(dims[dim].run, 1 << base);
    result.dims[dim].period *= span / detail::common_divisor(span, dims[dim].period);
    return result;
  }

  /// Whether both were built by the same steps.
  KACHEL_CONSTEXPR bool operator==(const Layout& other) const {
    bool same = size == other.size && rank == other.rank && depth == other.depth;
    for (int i = 0; i < rank; ++i) same = same && dims[i].extent == other.dims[i].extent;
    for (int i = 0; i < depth; ++i) {
      const detail::Transform& mine = transforms[i];
      const detail::Transform& theirs = other.transforms[i];
      same = same && mine.kind == theirs.kind && mine.dim == theirs.dim && mine.first == theirs.first &&
             mine.second == theirs.second;
    }
    return same;
  }

 private:
  using Kind = detail::Transform::Kind;

  KACHEL_CONSTEXPR Layout with(const detail::Transform& transform) const {
    if (depth == kMaxTransforms) detail::refuse("a layout has at most 8 transforms");
    if (transform.dim > rank - (transform.kind == Kind::replicate ? 0 : 1)) {
      detail::refuse("the layout has no such dimension");
    }
    Layout result = *this;
    result.transforms[result.depth++] = transform;
    return result;
  }

  KACHEL_CONSTEXPR void insert(int dim, const detail::Dimension& dimension) {
    if (rank == detail::kMaxLayoutRank) detail::refuse("a layout has at most 4 dimensions");
    for (int i = rank++; i > dim; --i) dims[i] = dims[i - 1];
    dims[dim] = dimension;
  }
};

namespace detail {

/// Holds coordinates on their way down through the transforms. At the end, at[0] is the offset.
struct Index {
  int at[kMaxLayoutRank] = {};
  bool valid = true;  ///< It is false in padding.
};

template <int Dim>
KACHEL_CONSTEXPR void close_gap(Index& index) {
  if constexpr (Dim + 1 < kMaxLayoutRank) {
    index.at[Dim] = index.at[Dim + 1];
    close_gap<Dim + 1>(index);
  }
}

template <int Dim>
KACHEL_CONSTEXPR void open_gap(Index& index) {
  if constexpr (Dim + 1 < kMaxLayoutRank) {
    open_gap<Dim + 1>(index);
    index.at[Dim + 1] = index.at[Dim];
  }
}

/// Maps the coordinates that a transform offers to those of the layout beneath it.
template <Transform T>
KACHEL_CONSTEXPR void undo(Index& index) {
  using Kind = Transform::Kind;
  const int x = index.at[T.dim];
  if constexpr (T.kind == Kind::embed) {
    index.at[T.dim] = x * T.first + index.at[T.dim + 1] * T.second;
    close_gap<T.dim + 1>(index);
  } else if constexpr (T.kind == Kind::merge) {
    open_gap<T.dim + 1>(index);
    index.at[T.dim] = static_cast<int>(static_cast<u32>(x) / T.first);
    index.at[T.dim + 1] = static_cast<int>(static_cast<u32>(x) % T.first);
  } else if constexpr (T.kind == Kind::swap) {
    index.at[T.dim] = index.at[T.first];
    index.at[T.first] = x;
  } else if constexpr (T.kind == Kind::pad) {
    index.valid = index.valid && x >= T.first && x < T.first + T.second;
    index.at[T.dim] = index.valid ? x - T.first : 0;
  } else if constexpr (T.kind == Kind::slice) {
    index.at[T.dim] = x + T.first;
  } else if constexpr (T.kind == Kind::replicate) {
    close_gap<T.dim>(index);
  } else {
    index.at[T.dim] = x ^ ((x >> T.first) & T.second);
  }
}

/// Takes coordinates down through all of a layout's transforms. Being a template, it leaves the compiler straight-line
/// code: a loop over the transforms would cost seconds to fold, and might not fold at all.
template <Layout L, int Depth = L.depth>
KACHEL_CONSTEXPR Index lower(Index index) {
  if constexpr (Depth == 0) {
    return index;
  } else {
    undo<L.transforms[Depth - 1]>(index);
    return lower<L, Depth - 1>(index);
  }
}

}  // namespace detail
}  // namespace kachel
