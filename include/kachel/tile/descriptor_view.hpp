// A matrix in global memory whose rows and columns are any merged, padded or gathered dimensions of a tensor.
#pragma once

#include "kachel/core/descriptor.hpp"
#include "kachel/tile/window.hpp"

namespace kachel {

/// One matrix of a descriptor that was made for this form. The descriptor must outlive the view, as a kernel's
/// argument does. With `vector_bytes`, each aligned vector along the axis is contiguous, and is padding wholly or not
/// at all.
template <Type T, DescriptorForm F, Access A = Access{}>
class DescriptorView : public detail::InGlobalMemory<A.read_once, false> {
 public:
  static constexpr Type kType = T;
  static constexpr Axis kVectorAxis = A.vector_axis;
  static constexpr int kVector = detail::greater(A.vector_bytes * 8 / bits_of(T), 1);
  static constexpr DescriptorForm kForm = F;

  KACHEL_DEVICE explicit DescriptorView(const Descriptor& descriptor, int batch = 0)
      : descriptor_(&descriptor), first_(descriptor.origin), shape_{descriptor.rows, descriptor.cols} {
    first_.add(detail::Cursor<F.batch_digits>::at(descriptor.digits + F.col_digits + F.row_digits, batch).terms, 1);
  }

  template <Distribution D>
  static KACHEL_CONSTEXPR int run() {
    constexpr int kRun = detail::lesser(D.run(A.vector_axis), int{kVector});
    return kRun;
  }

  KACHEL_DEVICE Coord shape() const { return shape_; }

  /// Returns the view of a part of the matrix, whose edges are then the guarded ones.
  KACHEL_DEVICE DescriptorView slice(Coord origin, Coord shape) const {
    DescriptorView part = *this;
    part.corner_ = corner_ + origin;
    part.shape_ = shape;
    return part;
  }

  /// A window's cursor for one of its rows or columns.
  template <Axis Along>
  struct Line {
    using Cursor = detail::Cursor<Along == Axis::row ? F.row_digits : F.col_digits>;

    Cursor cursor;
    int gathered = 0;  ///< This is the table's entry, or -1 where there is none.
  };

  template <Axis Along>
  KACHEL_DEVICE Line<Along> line_at(int index) const {
    Line<Along> line{Line<Along>::Cursor::at(digits<Along>(), (corner_ + detail::toward(Along, index)).along(Along))};
    if constexpr (Along == Axis::row) line.cursor.terms.add(first_, 1);
    look_up(line);
    return line;
  }

  template <Axis Along>
  KACHEL_DEVICE void advance(Line<Along>& line, int step) const {
    line.cursor.advance(digits<Along>(), Line<Along>::Cursor::at(digits<Along>(), step));
    look_up(line);
  }

  KACHEL_DEVICE char* address(const Line<Axis::row>& row, const Line<Axis::col>& col) const {
    detail::u64 offset = row.cursor.terms.offset + col.cursor.terms.offset;
    if constexpr (F.gathers)
      offset += static_cast<detail::u64>(descriptor_->table.stride) * (row.gathered + col.gathered);
    return static_cast<char*>(descriptor_->data) + detail::bytes_for<T>(static_cast<detail::i64>(offset));
  }

  KACHEL_DEVICE bool contains(Coord position, const Line<Axis::row>& row, const Line<Axis::col>& col) const {
    bool inside = (!A.guard_rows || detail::below(position.row, shape_.row)) &&
                  (!A.guard_cols || detail::below(position.col, shape_.col));
    if constexpr (F.gathers) inside &= detail::below(row.gathered + col.gathered, descriptor_->table.limit);
    KACHEL_UNROLL
    for (int i = 0; i < F.guards; ++i) {
      inside &=
          row.cursor.terms.guards[i] + col.cursor.terms.guards[i] < static_cast<u32>(descriptor_->guard_limits[i]);
    }
    return inside;
  }

 private:
  template <Axis Along>
  KACHEL_DEVICE const detail::DescriptorDigit* digits() const {
    return descriptor_->digits + (Along == Axis::row ? F.col_digits : 0);
  }

  template <Axis Along>
  KACHEL_DEVICE void look_up([[maybe_unused]] Line<Along>& line) const {
    if constexpr (F.gathers && Along == F.gathered_axis) {
      const detail::GatherTable& table = descriptor_->table;
      const u32 entry = line.cursor.terms.entry + (Along == Axis::col ? first_.entry : 0);
      const bool exists = entry < static_cast<u32>(table.size);
      const u32 value = detail::arch::load<4>(reinterpret_cast<const char*>(table.entries + entry), exists).words[0];
      line.gathered = exists ? static_cast<int>(value) : -1;
    }
  }

  const Descriptor* descriptor_;
  detail::Terms first_;  ///< These are the terms of the matrix's first element, which each row's cursor includes.
  Coord corner_ = {};
  Coord shape_;
};

/// A window on such a view keeps a cursor for each of the thread's rows and for each of its columns, or runs of them.
/// It reads the gather's table when it is made, and when it moves along the gathered axis.
template <class ViewType, Distribution D>
  requires detail::kHasCursors<ViewType>
struct Window<ViewType, D> {
  using View = ViewType;
  using Address = char*;

  View view;
  Coord position;  ///< This thread's first element lies here in the view.

  KACHEL_DEVICE Window(const View& of, Coord first) : view(of), position(first) {
    rows_.start(view, first.row);
    cols_.start(view, first.col);
  }

  KACHEL_DEVICE Coord position_of(int element) const { return position + detail::place<D.element>(element); }

  KACHEL_DEVICE bool contains(int element) const {
    return view.contains(position_of(element), rows_.of(element), cols_.of(element));
  }

  /// The element must be the first of a run.
  KACHEL_DEVICE char* address_of(int element) const { return view.address(rows_.of(element), cols_.of(element)); }

  KACHEL_DEVICE void move(Coord step) {
    rows_.advance(view, step.row);
    cols_.advance(view, step.col);
    position = position + step;
  }

  KACHEL_DEVICE Window moved(Coord step) const {
    Window result = *this;
    result.move(step);
    return result;
  }

 private:
  template <Axis Along>
  struct Lines {
    static constexpr Distribution kOwn = D.one_per(Along);
    static constexpr int kRun = Along == View::kVectorAxis ? View::template run<D>() : 1;
    static constexpr int kCount = kOwn.elements() / kRun;

    typename View::template Line<Along> all[kCount];

    KACHEL_DEVICE void start(const View& of, int first) {
      KACHEL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const Coord where = detail::toward(Along, first) + detail::place<kOwn.element>(i * kRun);
        all[i] = of.template line_at<Along>(where.along(Along));
      }
    }

    KACHEL_DEVICE void advance(const View& of, int step) {
      if (step == 0) return;
      KACHEL_UNROLL
      for (int i = 0; i < kCount; ++i) of.advance(all[i], step);
    }

    KACHEL_DEVICE const auto& of(int element) const {
      return all[detail::index_at<kOwn.element>(detail::place<D.element>(element)) / kRun];
    }
  };

  Lines<Axis::row> rows_;
  Lines<Axis::col> cols_;
};

}  // namespace kachel
