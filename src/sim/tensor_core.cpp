#include "sim/tensor_core.hpp"

#include <bit>
#include <cstring>

#include "sim/arithmetic.hpp"
#include "sim/descriptor.hpp"
#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

constexpr std::size_t kRows = 16;

// An H100 keeps about 14 of fp32's 24 significant bits in the sums of fp8 and bf8, and cuts off the rest.
constexpr u32 kFp8SumMask = ~0x3ffU;
constexpr u32 kTf32Mask = ~0x1fffU;

// The product dominates a simulated GEMM, and compilers do not reliably vectorise it by themselves.
using FourRows [[gnu::vector_size(16)]] = float;

struct Column {
  FourRows quarter[kRows / 4];  // NOLINT(*-avoid-c-arrays): a template argument would lose the vector attribute
};

using RowsOfA = std::array<BytesAlongK, kRows>;
using ColumnValues = std::array<float, kRows>;

/// A's values, [k][row].
template <std::size_t Depth>
using MatrixA = std::array<ColumnValues, Depth>;

/// Lane 4 g + q holds rows g and g + 8, and of every 8 columns, 2 q and 2 q + 1.
std::size_t group_of(std::size_t lane) { return lane / 4; }
std::size_t pair_of(std::size_t lane) { return 2 * (lane % 4); }

/// In every type, lane 4 g + q holds word q of the first (0) and of the second (1) 16 bytes along K.
void place_word(BytesAlongK& row, std::size_t lane, std::size_t half, u32 word) {
  std::memcpy(&row[(16 * half) + (4 * (lane % 4))], &word, sizeof word);
}

void place_a_fragment(RowsOfA& a, std::size_t lane, const u32* registers) {
  for (std::size_t j = 0; j < 4; ++j) place_word(a[group_of(lane) + (8 * (j % 2))], lane, j / 2, registers[j]);
}

template <Type T>
constexpr std::array<float, 256> kByteValues = [] {
  std::array<float, 256> values{};
  for (u32 code = 0; code < values.size(); ++code) values[code] = decode(T, code);
  return values;
}();

template <class Code, class Decode>
auto decode_all(const BytesAlongK& bytes, const Decode& value_of) {
  constexpr std::size_t kDepth = sizeof bytes / sizeof(Code);
  const auto codes = std::bit_cast<std::array<Code, kDepth>>(bytes);
  std::array<float, kDepth> values{};
  for (std::size_t k = 0; k < kDepth; ++k) values[k] = value_of(codes[k]);
  return values;
}

template <Type T>
auto values_of(const BytesAlongK& bytes) {
  if constexpr (T == Type::fp32) {
    return decode_all<u32>(bytes, [](u32 code) { return std::bit_cast<float>(code & kTf32Mask); });
  } else if constexpr (is_half(T)) {
    return decode_all<u16>(bytes, [](u32 code) { return widen(T, code); });
  } else {
    return decode_all<u8>(bytes, [](u32 code) { return kByteValues<T>[code]; });
  }
}

template <Type T>
auto matrix_of(const RowsOfA& rows) {
  MatrixA<8 * sizeof(BytesAlongK) / bits_of(T)> a{};
  for (std::size_t row = 0; row < kRows; ++row) {
    const auto values = values_of<T>(rows[row]);
    for (std::size_t k = 0; k < a.size(); ++k) a[k][row] = values[k];
  }
  return a;
}

/// The places of the two values that a row keeps of the four from k = 4 * quad: two bits each, the first lowest.
u32 kept_places(const PerLane<u32>& metadata, Type type, int selector, std::size_t row, std::size_t quad) {
  const std::size_t in_group =
      is_half(type) ? (2 * static_cast<std::size_t>(selector)) + (quad / 4) : (2 * (quad / 8)) + (row / 8);
  const std::size_t lane = (4 * (row % 8)) + in_group;
  const std::size_t nibble = is_half(type) ? (4 * (row / 8)) + (quad % 4) : quad % 8;
  const u32 places = (metadata[lane] >> (4 * nibble)) & 0xfU;
  if (places % 4 >= places / 4) {
    fail("nibble {} of lane {}'s sparse metadata {:#010x} is {}: its two places must ascend, as in 4, 8, 9, c, d and e",
         nibble, lane, metadata[lane], places % 4 == places / 4 ? "undefined" : "out of order");
  }
  return places;
}

/// A sparse A. The instruction picks B's values by the metadata, so a NaN in B that is not picked does no harm.
template <Type T>
class SparseA {
 public:
  SparseA(const RowsOfA& rows, const PerLane<u32>& metadata, int selector) : values_(matrix_of<T>(rows)) {
    for (std::size_t row = 0; row < kRows; ++row) {
      for (std::size_t quad = 0; quad < kKept / 2; ++quad) {
        const u32 places = kept_places(metadata, T, selector, row, quad);
        k_[2 * quad][row] = static_cast<u8>((4 * quad) + (places % 4));
        k_[(2 * quad) + 1][row] = static_cast<u8>((4 * quad) + (places / 4));
      }
    }
  }

  template <Type B>
  ColumnValues times(const BytesAlongK& first_run, const BytesAlongK& second_run) const {
    const auto b =
        std::bit_cast<std::array<float, 2 * kKept>>(std::array{values_of<B>(first_run), values_of<B>(second_run)});
    ColumnValues sum{};
    for (std::size_t kept = 0; kept < kKept; ++kept) {
      for (std::size_t row = 0; row < kRows; ++row) sum[row] += values_[kept][row] * b[k_[kept][row]];
    }
    return sum;
  }

 private:
  static constexpr std::size_t kKept = 8 * sizeof(BytesAlongK) / bits_of(T);

  MatrixA<kKept> values_;
  std::array<std::array<u8, kRows>, kKept> k_ = {};
};

/// Exact for int8, whose 32 products sum to at most 2^19.
template <std::size_t Depth>
ColumnValues times_column(const MatrixA<Depth>& a, const std::array<float, Depth>& b) {
  Column sum{};
  for (std::size_t k = 0; k < Depth; ++k) {
    const auto column = std::bit_cast<Column>(a[k]);
    sum.quarter[0] += column.quarter[0] * b[k];
    sum.quarter[1] += column.quarter[1] * b[k];
    sum.quarter[2] += column.quarter[2] * b[k];
    sum.quarter[3] += column.quarter[3] * b[k];
  }
  return std::bit_cast<ColumnValues>(sum);
}

template <Type T>
void update_sum(void* sums, std::size_t index, float product, bool add) {
  if constexpr (T == Type::int8) {
    u32& sum = static_cast<u32*>(sums)[index];
    sum = (add ? sum : 0) + static_cast<u32>(static_cast<int>(product));
  } else {
    float& sum = static_cast<float*>(sums)[index];
    sum = add ? sum + product : product;
    if constexpr (is_fp8(T)) sum = std::bit_cast<float>(std::bit_cast<u32>(sum) & kFp8SumMask);
  }
}

template <Type T>
void accumulate(const PerLane<void*>& c, std::size_t column, const ColumnValues& product, bool add) {
  const std::size_t index = (4 * (column / 8)) + (column % 2);
  for (std::size_t group = 0; group < 8; ++group) {
    void* sums = c[(4 * group) + (column % 8 / 2)];
    update_sum<T>(sums, index, product[group], add);
    update_sum<T>(sums, index + 2, product[group + 8], add);
  }
}

template <Type T>
void multiply_fragments(const PerLane<MmaOperands*>& lanes) {
  RowsOfA rows{};
  EightRows b{};
  PerLane<void*> c{};
  for (std::size_t lane = 0; lane < kWarpLanes; ++lane) {
    place_a_fragment(rows, lane, lanes[lane]->a);
    for (std::size_t half = 0; half < 2; ++half) place_word(b[group_of(lane)], lane, half, lanes[lane]->b[half]);
    c[lane] = lanes[lane]->c;
  }
  const auto a = matrix_of<T>(rows);
  for (std::size_t i = 0; i < b.size(); ++i) accumulate<T>(c, i, times_column(a, values_of<T>(b[i])), true);
}

template <Type T>
void multiply_sparse_fragments(int selector, const PerLane<MmaOperands*>& lanes) {
  RowsOfA rows{};
  std::array<EightRows, 2> b{};
  PerLane<u32> metadata{};
  PerLane<void*> c{};
  for (std::size_t lane = 0; lane < kWarpLanes; ++lane) {
    place_a_fragment(rows, lane, lanes[lane]->a);
    for (std::size_t j = 0; j < 4; ++j) place_word(b[j / 2][group_of(lane)], lane, j % 2, lanes[lane]->b[j]);
    metadata[lane] = lanes[lane]->metadata;
    c[lane] = lanes[lane]->c;
  }
  const SparseA<T> a(rows, metadata, selector);
  for (std::size_t i = 0; i < b[0].size(); ++i) accumulate<T>(c, i, a.template times<T>(b[0][i], b[1][i]), true);
}

RowsOfA read_a(const WgmmaSlice& slice, SharedMemory& shared) {
  if (!slice.a_in_registers) {
    const Descriptor a(slice.a, slice.form.a_mn_major);
    std::array<EightRows, 2> halves{};
    a.read_rows(shared, slice.first_row, halves[0]);
    a.read_rows(shared, slice.first_row + 8, halves[1]);
    return std::bit_cast<RowsOfA>(halves);
  }
  RowsOfA rows{};
  for (std::size_t lane = 0; lane < kWarpLanes; ++lane) place_a_fragment(rows, lane, slice.a_registers[lane].data());
  return rows;
}

template <Type A, Type B>
void multiply_sparse_slice(const WgmmaSlice& slice, SharedMemory& shared) {
  const SparseA<A> a(read_a(slice, shared), slice.metadata, slice.form.selector);
  const Descriptor descriptor(slice.b, false);
  const auto columns = static_cast<u32>(slice.form.n);
  std::array<EightRows, 2> b{};
  for (u32 first = 0; first < columns; first += 8) {
    descriptor.read_rows(shared, first, b[0]);
    descriptor.second_run().read_rows(shared, first, b[1]);
    for (std::size_t i = 0; i < b[0].size(); ++i) {
      accumulate<A>(slice.c, first + i, a.template times<B>(b[0][i], b[1][i]), slice.add);
    }
  }
}

template <Type A, Type B = A>
void multiply_slice(const WgmmaSlice& slice, SharedMemory& shared) {
  if constexpr (is_half(A) || is_fp8(A)) {
    if (slice.form.sparse) {
      multiply_sparse_slice<A, B>(slice, shared);
      return;
    }
  }
  const auto a = matrix_of<A>(read_a(slice, shared));
  const Descriptor descriptor(slice.b, slice.form.b_mn_major);
  const auto columns = static_cast<u32>(slice.form.n);
  EightRows b{};
  for (u32 first = 0; first < columns; first += 8) {
    descriptor.read_rows(shared, first, b);
    for (std::size_t i = 0; i < b.size(); ++i) {
      accumulate<A>(slice.c, first + i, times_column(a, values_of<B>(b[i])), slice.add);
    }
  }
}

template <Type A>
void multiply_fp8_slice(const WgmmaSlice& slice, SharedMemory& shared) {
  if (slice.form.b == Type::fp8) {
    multiply_slice<A, Type::fp8>(slice, shared);
  } else {
    multiply_slice<A, Type::bf8>(slice, shared);
  }
}

/// Where one half of a lane's word for one of the four 8 x 8 matrices lies in shared memory.
u8* matrix_element(const PerLane<MatrixRow*>& lanes, std::size_t lane, std::size_t matrix, std::size_t half,
                   bool transpose) {
  const std::size_t row = transpose ? pair_of(lane) + half : group_of(lane);
  const std::size_t column = transpose ? group_of(lane) : pair_of(lane) + half;
  return lanes[(8 * matrix) + row]->row + (2 * column);
}

}  // namespace

void read_matrices(const PerLane<MatrixRow*>& lanes, bool transpose) {
  for (std::size_t lane = 0; lane < kWarpLanes; ++lane) {
    for (std::size_t matrix = 0; matrix < 4; ++matrix) {
      u16 low = 0;
      u16 high = 0;
      std::memcpy(&low, matrix_element(lanes, lane, matrix, 0, transpose), sizeof low);
      std::memcpy(&high, matrix_element(lanes, lane, matrix, 1, transpose), sizeof high);
      lanes[lane]->words[matrix] = u32{high} << 16 | low;
    }
  }
}

void write_matrices(const PerLane<MatrixRow*>& lanes, bool transpose) {
  for (std::size_t lane = 0; lane < kWarpLanes; ++lane) {
    for (std::size_t matrix = 0; matrix < 4; ++matrix) {
      for (std::size_t half = 0; half < 2; ++half) {
        const auto element = static_cast<u16>(lanes[lane]->words[matrix] >> (16 * half));
        std::memcpy(matrix_element(lanes, lane, matrix, half, transpose), &element, sizeof element);
      }
    }
  }
}

void multiply(Type type, const PerLane<MmaOperands*>& lanes) {
  switch (type) {
    case Type::fp16: multiply_fragments<Type::fp16>(lanes); break;
    case Type::bf16: multiply_fragments<Type::bf16>(lanes); break;
    case Type::fp32: multiply_fragments<Type::fp32>(lanes); break;
    default: multiply_fragments<Type::int8>(lanes);
  }
}

void multiply_sparse(Type type, int selector, const PerLane<MmaOperands*>& lanes) {
  if (type == Type::fp16) {
    multiply_sparse_fragments<Type::fp16>(selector, lanes);
  } else {
    multiply_sparse_fragments<Type::bf16>(selector, lanes);
  }
}

void check_operands(const WgmmaSlice& slice, SharedMemory& shared) {
  if (!slice.a_in_registers) Descriptor(slice.a, slice.form.a_mn_major).check_rows(shared, slice.first_row, kRows);
  const Descriptor b(slice.b, slice.form.b_mn_major);
  b.check_rows(shared, 0, static_cast<u32>(slice.form.n));
  if (!slice.form.sparse) return;
  b.second_run().check_rows(shared, 0, static_cast<u32>(slice.form.n));
  const std::size_t quads = is_half(slice.form.a) ? 8 : 16;
  for (std::size_t i = 0; i < kRows * quads; ++i) {
    kept_places(slice.metadata, slice.form.a, slice.form.selector, i / quads, i % quads);
  }
}

void list_chunks(const WgmmaSlice& slice, std::vector<u32>& addresses) {
  addresses.clear();
  if (!slice.a_in_registers) Descriptor(slice.a, slice.form.a_mn_major).list_chunks(slice.first_row, kRows, addresses);
  const Descriptor b(slice.b, slice.form.b_mn_major);
  b.list_chunks(0, static_cast<u32>(slice.form.n), addresses);
  if (slice.form.sparse) b.second_run().list_chunks(0, static_cast<u32>(slice.form.n), addresses);
}

void multiply(const WgmmaSlice& slice, SharedMemory& shared) {
  switch (slice.form.a) {
    case Type::fp16: multiply_slice<Type::fp16>(slice, shared); break;
    case Type::bf16: multiply_slice<Type::bf16>(slice, shared); break;
    case Type::fp32: multiply_slice<Type::fp32>(slice, shared); break;
    case Type::fp8: multiply_fp8_slice<Type::fp8>(slice, shared); break;
    case Type::bf8: multiply_fp8_slice<Type::bf8>(slice, shared); break;
    default: multiply_slice<Type::int8>(slice, shared);
  }
}

}  // namespace kachel::detail::sim
