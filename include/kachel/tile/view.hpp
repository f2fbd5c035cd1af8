// Views give a matrix in memory a type and an address for each coordinate. Windows and loads work through this much:
//
//   run<D>()                     how many of a thread's elements one access moves
//   locate(position)             what a window keeps for a thread's first element, usually its address
//   reach(base, position, step)  the address of position + step, given base = locate(position)
//   contains(position)           false where reads give zero and writes are dropped
//   read<Bytes>, write<Bytes>    the access itself
#pragma once

#include "kachel/arch/arch.hpp"
#include "kachel/core/array.hpp"
#include "kachel/core/layout.hpp"

namespace kachel {

/// Says what a kernel promises about an array in global memory, and which of its edges need predication.
struct Access {
  /// If this is more than one element, the array is contiguous along `vector_axis`, and its address, its other stride,
  /// its length along that axis and every window's origin are multiples of this. Otherwise any strides will do.
  detail::u8 vector_bytes = 0;
  Axis vector_axis = Axis::col;
  bool guard_rows = true;
  bool guard_cols = true;
  bool read_once = false;  ///< No running kernel writes the array, and it is not worth a place in the caches.
  /// No stride is negative, a window spans less than 2 GiB, and its origin is the same in all lanes of a warp. AMD's
  /// GPUs then use buffer instructions, whose bounds the hardware checks.
  bool buffered = false;
};

namespace detail {

template <Type T, class Count>
KACHEL_CONSTEXPR Count bytes_for(Count elements) {
  constexpr int kBits = bits_of(T);
  if constexpr (kBits >= 8) {
    return elements * (kBits / 8);
  } else {
    return elements / (8 / kBits);
  }
}

KACHEL_CONSTEXPR bool below(int position, int limit) { return static_cast<u32>(position) < static_cast<u32>(limit); }

template <bool ReadOnce, bool Buffered>
struct InGlobalMemory {
  static constexpr bool kBuffered = Buffered && is_amd(kArch);
  using Address = Conditional<kBuffered, BufferAddress, char*>;
  static constexpr bool kInGlobalMemory = true;
  static constexpr bool kHasMatrixAccess = false;

  template <int Bytes>
  static KACHEL_DEVICE Packet<Bytes> read(Address address, bool valid) {
    return arch::load<Bytes, ReadOnce>(address, valid);
  }

  template <int Bytes>
  static KACHEL_DEVICE void write(Address address, const Packet<Bytes>& packet, bool valid) {
    arch::store<Bytes>(address, packet, valid);
  }
};

template <class SharedOrClusterAddress>
struct InSharedMemory {
  using Address = SharedOrClusterAddress;
  static constexpr bool kInGlobalMemory = false;
  static constexpr bool kBuffered = false;

  template <int Bytes>
  static KACHEL_DEVICE Packet<Bytes> read(Address address, bool valid) {
    return valid ? arch::load<Bytes>(address) : Packet<Bytes>{};
  }

  template <int Bytes>
  static KACHEL_DEVICE void write(Address address, const Packet<Bytes>& packet, bool valid) {
    if (valid) arch::store<Bytes>(address, packet);
  }
};

template <class Address>
inline constexpr bool kIsLocal = false;
template <>
inline constexpr bool kIsLocal<SharedAddress> = true;

/// Returns for how many indices two maps agree, as a power of two.
KACHEL_CONSTEXPR int common_run(const Digits& a, const Digits& b, int most) {
  int run = 1;
  while (run < most && a.size() % (2 * run) == 0 && run < b.size() && a.place(run) == b.place(run)) run *= 2;
  return run;
}

/// Computes addresses in a matrix that is stored as PackedArray describes.
template <Type T, Distribution Unit>
struct PackedOrder {
  static constexpr Type kType = T;
  static constexpr int kUnitBytes = unit_bytes(T, Unit);
  static constexpr int kUnitRows = Unit.shape().row;
  static constexpr int kUnitCols = Unit.shape().col;

  template <Distribution D>
  static KACHEL_CONSTEXPR int run() {
    constexpr Coord kOfThreads = D.thread.bits();
    constexpr Coord kOfElements = D.element.bits();
    static_assert(
        (kOfThreads.row & kOfElements.row) % kUnitRows == 0 && (kOfThreads.col & kOfElements.col) % kUnitCols == 0,
        "inside a packed unit, threads and elements must come in powers of two");
    constexpr int kRun = common_run(D.element, storage_order(Unit), 128 / bits_of(T));
    return kRun;
  }

  static_assert(is_power_of_two(kUnitRows) && is_power_of_two(kUnitCols), "a unit's sides must be powers of two");

  // These round down, also before the matrix's start.
  static KACHEL_DEVICE int slab_of(Coord where) { return (where.row & -kUnitRows) / kUnitRows; }
  static KACHEL_DEVICE int unit_of(Coord where) { return (where.col & -kUnitCols) / kUnitCols; }
  static KACHEL_DEVICE bool allows(Coord step) { return step.row % kUnitRows == 0 && step.col % kUnitCols == 0; }

  /// A thread's position and the steps to its elements have no bit in common, so their results add up.
  static KACHEL_DEVICE int byte_in_unit(Coord where) { return bytes_for<T>(index_at<storage_order(Unit)>(where)); }
};

}  // namespace detail

/// Views a strided matrix in global memory. Offsets are 64-bit.
template <Type T, Access A = Access{}>
struct GlobalView : detail::InGlobalMemory<A.read_once, A.buffered> {
  static constexpr Type kType = T;
  static constexpr Axis kVectorAxis = A.vector_axis;
  static constexpr int kVector = detail::greater(A.vector_bytes * 8 / bits_of(T), 1);

  StridedArray array;

  KACHEL_DEVICE explicit GlobalView(const StridedArray& source) : array(source) {
    if constexpr (kVector > 1) {
      constexpr bool kAlongCols = A.vector_axis == Axis::col;
      detail::i64& unit_stride = kAlongCols ? array.col_stride : array.row_stride;
      KACHEL_EXPECT(unit_stride == 1 && (kAlongCols ? array.cols : array.rows) % kVector == 0,
                    "a view with vector_bytes needs a contiguous axis whose length is a multiple of the vector");
      unit_stride = 1;  // The compiler now knows it.
    }
  }

  template <Distribution D>
  static KACHEL_CONSTEXPR int run() {
    constexpr int kRun = detail::lesser(D.run(A.vector_axis), int{kVector});
    return kRun;
  }

  KACHEL_DEVICE Coord shape() const { return {array.rows, array.cols}; }

  /// Returns the view of a submatrix, whose edges are then the predicated ones.
  KACHEL_DEVICE GlobalView slice(Coord origin, Coord shape) const {
    return GlobalView({locate(origin), shape.row, shape.col, array.row_stride, array.col_stride});
  }

  KACHEL_DEVICE char* locate(Coord position) const { return reach(static_cast<char*>(array.data), {}, position); }

  KACHEL_DEVICE char* reach(char* base, Coord /*position*/, Coord step) const {
    return base + detail::bytes_for<T>(step.row * array.row_stride + step.col * array.col_stride);
  }

  KACHEL_DEVICE bool contains(Coord position) const {
    return (!A.guard_rows || detail::below(position.row, array.rows)) &&
           (!A.guard_cols || detail::below(position.col, array.cols));
  }
};

/// Views a matrix in shared memory, in any layout of two dimensions. Only the layout's padding is predicated. With a
/// ClusterAddress it can be read from another block.
template <Type T, Layout L, class Where = SharedAddress>
struct SharedView : detail::InSharedMemory<Where> {
  static_assert(L.rank == 2, "a view needs a layout of two dimensions: merge the others first");

  static constexpr Type kType = T;
  static constexpr int kBytes = detail::bytes_for<T>(L.size);
  /// Only along this axis may 16-byte accesses be possible.
  static constexpr Axis kVectorAxis = L.dims[0].run > L.dims[1].run ? Axis::row : Axis::col;
  static constexpr int kVector = detail::lesser(detail::greater(L.dims[0].run, L.dims[1].run), 128 / bits_of(T));
  static constexpr bool kHasMatrixAccess =
      detail::kIsLocal<Where> && bits_of(T) >= 8 && kVector * bits_of(T) == 128 && !L.padded;

  Where start;

  KACHEL_DEVICE explicit SharedView(Where address) : start(address) {}

  template <Distribution D>
  static KACHEL_CONSTEXPR int run() {
    constexpr int kRun = detail::lesser(D.run(kVectorAxis), int{kVector});
    return kRun;
  }

  /// A swizzled address is of no use for finding its neighbours', so reach() starts from the position.
  KACHEL_DEVICE Where locate(Coord /*position*/) const { return start; }

  /// The whole periods of a constant step become an immediate offset. The few different remainders give common
  /// subexpressions, which the compiler hoists out of loops.
  KACHEL_DEVICE Where reach(Where /*base*/, Coord position, Coord step) const {
    KACHEL_EXPECT(detail::below(position.row + step.row, L.dims[0].extent) &&
                      detail::below(position.col + step.col, L.dims[1].extent),
                  "a window reaches outside its shared-memory view");
    if constexpr (L.padded) {
      return start + offset(position.row + step.row, position.col + step.col);
    } else {
      const int rest = offset(position.row + step.row % kRowPeriod, position.col + step.col % kColPeriod);
      return start + detail::arch::opaque(rest) + whole_periods(step);
    }
  }

  KACHEL_DEVICE bool contains(Coord position) const {
    if constexpr (L.padded) {
      return detail::lower<L>({{position.row, position.col}}).valid;
    } else {
      return true;
    }
  }

  /// Returns the rest of the matrix, from a corner at whole periods of the layout. Windows at one origin in several
  /// such views share their address arithmetic.
  KACHEL_DEVICE SharedView from(Coord corner) const {
    static_assert(!L.padded, "a padded view cannot be shifted");
    KACHEL_EXPECT(corner.row % kRowPeriod == 0 && corner.col % kColPeriod == 0,
                  "a view can only be shifted by whole periods of its layout");
    return SharedView(start + whole_periods(corner));
  }

  /// Returns the same matrix in the block of the cluster that has this rank.
  KACHEL_DEVICE auto in_block(int rank) const {
    const detail::ClusterAddress there = detail::arch::in_block(start, rank);
    return SharedView<T, L, detail::ClusterAddress>(there);
  }

 private:
  static constexpr int kRowPeriod = L.dims[0].period;
  static constexpr int kColPeriod = L.dims[1].period;

  static KACHEL_CONSTEXPR int offset(int row, int col) {
    return detail::bytes_for<T>(detail::lower<L>({{row, col}}).at[0]);
  }

  static KACHEL_DEVICE int whole_periods(Coord step) {
    constexpr int kDown = offset(kRowPeriod, 0) - offset(0, 0);
    constexpr int kAcross = offset(0, kColPeriod) - offset(0, 0);
    return step.row / kRowPeriod * kDown + step.col / kColPeriod * kAcross;
  }
};

/// Views a packed matrix in global memory. Coordinates are the matrix's own, and windows move by whole units.
template <Type T, Distribution Unit, Access A = Access{}>
struct PackedView : detail::InGlobalMemory<A.read_once, A.buffered>, detail::PackedOrder<T, Unit> {
  using Order = detail::PackedOrder<T, Unit>;

  PackedArray array;

  KACHEL_DEVICE explicit PackedView(const PackedArray& source) : array(source) {}

  KACHEL_DEVICE char* locate(Coord position) const { return reach(static_cast<char*>(array.data), {}, position); }

  KACHEL_DEVICE char* reach(char* base, Coord /*position*/, Coord step) const {
    const detail::i64 unit = static_cast<detail::i64>(Order::slab_of(step)) * array.units + Order::unit_of(step);
    return base + unit * Order::kUnitBytes + Order::byte_in_unit(step);
  }

  KACHEL_DEVICE bool contains(Coord position) const {
    return (!A.guard_rows || detail::below(Order::slab_of(position), array.slabs)) &&
           (!A.guard_cols || detail::below(Order::unit_of(position), array.units));
  }
};

/// Views a piece of a packed matrix in shared memory, in the same order.
template <Type T, Distribution Unit, Coord Extent>
struct SharedPackedView : detail::InSharedMemory<SharedAddress>, detail::PackedOrder<T, Unit> {
  using Order = detail::PackedOrder<T, Unit>;

  static constexpr bool kHasMatrixAccess = false;
  static constexpr int kUnits = Extent.col / Order::kUnitCols;
  static constexpr int kBytes = Extent.row / Order::kUnitRows * kUnits * Order::kUnitBytes;

  SharedAddress start;

  KACHEL_DEVICE explicit SharedPackedView(SharedAddress address) : start(address) {}

  KACHEL_DEVICE SharedAddress locate(Coord position) const { return reach(start, {}, position); }

  KACHEL_DEVICE SharedAddress reach(SharedAddress base, Coord /*position*/, Coord step) const {
    return base + (Order::slab_of(step) * kUnits + Order::unit_of(step)) * Order::kUnitBytes +
           Order::byte_in_unit(step);
  }

  KACHEL_DEVICE bool contains(Coord /*position*/) const { return true; }
};

}  // namespace kachel
