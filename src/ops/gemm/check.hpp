// Checks of the arrays that callers pass. Each throws BadCall with the argument's name, its value and the fix.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "kachel/core/array.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

inline constexpr std::int64_t kLargestDimension = (std::int64_t{1} << 31) - 1;

/// Of more products of int8, the sum could wrap in int32.
inline constexpr std::int64_t kLongestInt8Sum = kLargestDimension / 128 / 128;

int bytes_of(Type type);

void check_type(std::string_view name, Type type, std::initializer_list<Type> allowed);

/// That the dimensions are in range, the address is aligned to an element, and the array lies on the device.
void check_array(std::string_view name, const ConstMatrix& matrix, Device device,
                 std::string_view owner = "the weight");

/// `because` completes "it must be [rows, cols], ...".
void check_shape(std::string_view name, const ConstMatrix& matrix, std::int64_t rows, std::int64_t cols,
                 std::string_view because);

/// `count` matrices like the first, `stride` elements apart.
struct Matrices : ConstMatrix {
  // NOLINTNEXTLINE(google-explicit-constructor): a matrix is a batch of one
  Matrices(const ConstMatrix& first, std::int64_t how_many = 1, std::int64_t apart = 0)
      : ConstMatrix(first),
        count(apart == 0 ? std::min<std::int64_t>(how_many, 1) : how_many),
        stride(count > 1 ? apart : 0) {}

  std::int64_t count;
  std::int64_t stride;
};

/// That no two elements of an output share memory.
void check_writable(std::string_view name, const Matrices& out);

void check_batch_stride(std::int64_t stride, std::int64_t batches);

void check_bias(const std::optional<ConstVector>& bias, std::int64_t n, const Matrices& out);
void check_activation(Activation activation, bool gated = false);

/// The target for arrays on a device: the named one, which must run there, or else the device's own.
Target& target_named(const std::string& name, Device device);

/// Slices of one buffer that interleave without touching, such as its left and right columns, pass.
void check_apart(std::string_view out_name, const Matrices& out, std::string_view input_name, const Matrices& input);

/// From the lowest byte of the matrix to its highest.
Region region_of(const Matrices& matrices, bool writable = false);
inline Region region_of(const Matrix& matrix, bool writable = false) { return region_of(Matrices(matrix), writable); }

StridedArray strided(const ConstMatrix& matrix);

ConstMatrix as_row(const ConstVector& vector);

}  // namespace kachel::detail
