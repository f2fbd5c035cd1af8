// A matrix in global memory whose rows lie anywhere, as those of a paged cache or of an expert's tokens do.
#pragma once

#include "kachel/tile/lanes.hpp"
#include "kachel/tile/window.hpp"

namespace kachel {

/// One warp's view, in which lane r % kLanes supplies the address of row r. So the warp works out each address once,
/// however many lanes share the row. A row whose address is null reads as zeros and drops writes.
template <Type T, Access A = Access{}>
struct GatheredRows : detail::InGlobalMemory<A.read_once, false> {
  static_assert(A.vector_axis == Axis::col, "gathered rows can be contiguous only along a row");
  static constexpr Type kType = T;
  static constexpr Axis kVectorAxis = Axis::col;
  static constexpr int kVector = detail::greater(A.vector_bytes * 8 / bits_of(T), 1);

  char* own_row;
  int cols;
  detail::i64 col_stride;

  KACHEL_DEVICE GatheredRows(void* row, int length, detail::i64 stride = 1)
      : own_row(static_cast<char*>(row)), cols(length), col_stride(kVector > 1 ? 1 : stride) {}

  template <Distribution D>
  static KACHEL_CONSTEXPR int run() {
    constexpr int kRun = detail::lesser(D.run(Axis::col), int{kVector});
    return kRun;
  }
};

/// The whole warp makes such a window, which keeps the address of each of the thread's rows. It moves only along them.
template <class ViewType, Distribution D>
  requires detail::kHasRowsInLanes<ViewType>
struct Window<ViewType, D> {
  using View = ViewType;
  using Address = char*;

  View view;
  Coord position;  ///< This thread's first element lies here in the view.

  KACHEL_DEVICE Window(const View& of, Coord first) : view(of), position(first) {
    const auto own = detail::bit_cast<detail::u64>(view.own_row);
    KACHEL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const int lane = (first.row + detail::place<kPerRow.element>(i).row) & (kLanes - 1);
      const auto low = static_cast<u32>(from_lane(static_cast<int>(own), lane));
      const auto high = static_cast<u32>(from_lane(static_cast<int>(own >> 32), lane));
      const detail::u64 start = static_cast<detail::u64>(high) << 32 | low;
      rows_[i] = {detail::arch::opaque(detail::bit_cast<char*>(start + bytes_to(first.col))),
                  start == 0 ? 0 : view.cols};
    }
  }

  KACHEL_DEVICE Coord position_of(int element) const { return position + detail::place<D.element>(element); }

  KACHEL_DEVICE bool contains(int element) const {
    return detail::below(position_of(element).col, row_of(element).cols);
  }

  KACHEL_DEVICE char* address_of(int element) const {
    return row_of(element).first + bytes_to(detail::place<D.element>(element).col);
  }

  KACHEL_DEVICE void move(Coord step) {
    KACHEL_EXPECT(step.row == 0, "a window on gathered rows cannot move to other rows: make a new one");
    position = position + step;
    KACHEL_UNROLL
    for (Row& row : rows_) row.first += bytes_to(step.col);
  }

  KACHEL_DEVICE Window moved(Coord step) const {
    Window result = *this;
    result.move(step);
    return result;
  }

 private:
  static constexpr Distribution kPerRow = D.one_per_row();
  static constexpr int kRows = kPerRow.elements();

  struct Row {
    char* first;  ///< The thread's first element of the row lies here.
    int cols;
  };

  KACHEL_DEVICE detail::i64 bytes_to(int col) const { return detail::bytes_for<View::kType>(col * view.col_stride); }

  KACHEL_DEVICE const Row& row_of(int element) const {
    return rows_[detail::index_at<kPerRow.element>(detail::place<D.element>(element))];
  }

  Row rows_[kRows];
};

}  // namespace kachel
