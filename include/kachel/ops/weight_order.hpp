// Maps between the coordinates of a plain weight and those of a packed one. Packing is rare, so its kernels go element
// by element.
#pragma once

#include "kachel/ops/pack_arguments.hpp"
#include "kachel/tile/load_store.hpp"

namespace kachel::detail {

struct PlainRow {
  int expert = 0;
  int row = -1;  ///< It counts within the expert, and is -1 for padding.
};

template <Packing P>
struct WeightOrder {
  using Arguments = PackArguments;
  static constexpr int kThreads = kPackThreads;
  static constexpr int kBlocksPerSm = 4;

  /// nvfp4 has a global scale for each expert or each row, and two-level scales have one for each row.
  static constexpr bool kHasGlobalScale = P.has_groups() && (P.scale == Type::fp8 || P.is_two_level());
  static constexpr bool kScalesRows = is_narrow(P.codes) && !P.has_groups();
  static constexpr int kChunk = WeightShape::kChunk;

  /// Calls body(row, col) for each place in such a grid, shared out among all threads.
  template <class Body>
  static KACHEL_DEVICE void for_each(int rows, i64 cols, const Body& body) {
    KACHEL_NO_UNROLL
    for (i64 i = i64{block_index()} * kThreads + thread_index(); i < rows * cols; i += i64{block_count()} * kThreads) {
      body(static_cast<int>(i / cols), i % cols);
    }
  }

  static KACHEL_DEVICE int entry(const StridedArray& table, int index, int expert = 0) {
    return static_cast<int>(
        load_element(GlobalView<Type::int32>(table), {lesser(expert, table.rows - 1), index}).code(0));
  }

  static KACHEL_DEVICE PlainRow plain_row(const WeightShape& shape, int packed_row) {
    return {packed_row / shape.packed_rows, plain_row_of(packed_row % shape.packed_rows, shape.n, shape.gated)};
  }

  static KACHEL_DEVICE int packed_row(const WeightShape& shape, PlainRow plain) {
    const int half = shape.gated && plain.row >= shape.n / 2 ? 1 : 0;
    const int in_half = plain.row - half * (shape.n / 2);
    return plain.expert * shape.packed_rows +
           (shape.gated ? in_half / 8 * kSlabRows + half * 8 + in_half % 8 : in_half);
  }

  /// Returns -1 for padding.
  static KACHEL_DEVICE int plain_col(const WeightShape& shape, PlainRow plain, int packed_col) {
    if (shape.column_of.data != nullptr) return entry(shape.column_of, packed_col, plain.expert);
    return packed_col < shape.k ? packed_col : -1;
  }

  static KACHEL_DEVICE Coord in_values(const WeightShape& shape, PlainRow plain, int col) {
    return {plain.expert * shape.n + plain.row, col};
  }

  static KACHEL_DEVICE Coord in_scales(const WeightShape& shape, PlainRow plain, int packed_col) {
    const int group = shape.group_of.data != nullptr ? entry(shape.group_of, packed_col / kChunk)
                                                     : lesser(packed_col / shape.group_size, shape.scale_cols - 1);
    return {plain.expert * shape.scale_rows + plain.row / shape.group_rows, group};
  }

  static KACHEL_DEVICE Coord in_global_scales(const PackArguments& arguments, PlainRow plain) {
    const bool by_row = P.is_two_level() || arguments.global_scales.rows > arguments.shape.experts;
    return by_row ? in_values(arguments.shape, plain, 0) : Coord{plain.expert, 0};
  }

  template <Part Which>
  struct Stored {
    static constexpr PackedForm kForm = P.form(Which);
    static constexpr Type kType = kForm.type;
    static constexpr int kBits = bits_of(kType);
    static constexpr int kInWord = 32 / kBits;
    static constexpr int kUnitWords = kForm.bytes() / 4;
    static constexpr Digits kOrder = storage_order(kForm.unit);
    static constexpr int kElements = kOrder.size();
    static constexpr int kCoverRows = kForm.cover().row;
    static constexpr int kCoverCols = kForm.cover().col;
    static constexpr int kBlockRows = kForm.block.row;
    static constexpr int kBlockCols = kForm.block.col;

    static KACHEL_DEVICE GlobalView<Type::int32> word(const PackedArray& array, int slab, i64 in_slab) {
      return GlobalView<Type::int32>(
          {static_cast<u32*>(array.data) + i64{slab} * array.units * kUnitWords + in_slab, 1, 1});
    }

    /// Returns the element that goes with a place in the packed weight.
    static KACHEL_DEVICE u32 read(const PackArguments& arguments, Coord where) {
      const int index = index_at<kOrder>({where.row / kBlockRows, where.col / kBlockCols});
      const i64 in_slab = i64{where.col / kCoverCols} * kUnitWords + index / kInWord;
      const auto view = word(arguments.packed[static_cast<int>(Which)], where.row / kCoverRows, in_slab);
      const u32 bits = load_element(view, {}).code(0);
      return ((kType == Type::fp4 ? gather_fp4(bits) : bits) >> (index % kInWord * kBits)) & (~0U >> (32 - kBits));
    }

    /// Writes all of the part. code_at(place in the packed weight) gives the element whose block starts there.
    template <class CodeAt>
    static KACHEL_DEVICE void write(const PackArguments& arguments, const CodeAt& code_at) {
      const PackedArray& array = arguments.packed[static_cast<int>(Which)];
      for_each(array.slabs, i64{array.units} * kUnitWords, [&](int slab, i64 in_slab) KACHEL_INLINE_LAMBDA {
        const Coord corner{slab * kCoverRows, static_cast<int>(in_slab / kUnitWords) * kCoverCols};
        const int first = static_cast<int>(in_slab % kUnitWords) * kInWord;
        Tile<Type::int32, Distribution{}> bits;
        KACHEL_NO_UNROLL
        for (int index = first; index < lesser(first + kInWord, int{kElements}); ++index) {
          const Coord inside = place<kOrder>(index);
          bits.words[0] |= code_at(corner + Coord{inside.row * kBlockRows, inside.col * kBlockCols})
                           << ((index - first) * kBits);
        }
        if constexpr (kType == Type::fp4) bits.words[0] = spread_fp4(bits.words[0]);
        store_element(word(array, slab, in_slab), {}, bits);
      });
    }
  };

  template <Type T>
  static KACHEL_DEVICE float value_of(u32 code) {
    Tile<T, Distribution{}> element;
    element.set_code(0, code);
    return element.get(0);
  }

  template <Type T>
  static KACHEL_DEVICE u32 code_of(float value) {
    Tile<T, Distribution{}> element;
    element.set(0, value);
    return element.code(0);
  }

  template <Type T>
  static KACHEL_DEVICE float read_value(const StridedArray& array, Coord where) {
    return load_element(GlobalView<T>(array), where).get(0);
  }

  template <Type T>
  static KACHEL_DEVICE void write_code(const StridedArray& array, Coord where, u32 code) {
    Tile<T, Distribution{}> element;
    element.set_code(0, code);
    store_element(GlobalView<T>(array), where, element);
  }
};

}  // namespace kachel::detail
