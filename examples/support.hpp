// The tutorial's steps share these bf16 matrices on the kernels' device, and this check of a result.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "kachel/host/launch.hpp"
#include "kachel/tile/load_store.hpp"

namespace tutorial {

/// Holds a matrix in host memory.
struct Values {
  int cols = 0;
  std::vector<float> all;

  double operator()(int row, int col) const { return all[static_cast<std::size_t>(row) * cols + col]; }
};

/// Holds a row-major bf16 matrix in a Buffer.
struct Array {
  int rows;
  int cols;
  kachel::Buffer buffer{kachel::kernel_device(), sizeof(std::uint16_t) * rows * cols};

  /// Returns the matrix as a kernel takes it.
  kachel::StridedArray strided() const { return {buffer.data(), rows, cols, cols}; }

  /// Returns it for an InMap or an OutMap of two dimensions, or of three if its rows are so many matrices.
  auto argument(int matrices = 0) const {
    const auto shape = matrices == 0 ? kachel::Extents{rows, cols} : kachel::Extents{matrices, rows / matrices, cols};
    return kachel::array_argument({buffer.data(), kachel::Type::bf16, buffer.device(), shape});
  }

  Values download() const {
    std::vector<std::uint16_t> codes(buffer.bytes() / sizeof(std::uint16_t));
    buffer.download(codes.data(), buffer.bytes());
    Values values{cols, {}};
    for (const std::uint32_t code : codes) values.all.push_back(std::bit_cast<float>(code << 16));
    return values;
  }
};

/// Returns multiples of 1/128 from -1 to 1, which bf16 holds exactly.
inline Array random_array(int rows, int cols) {
  static std::minstd_rand random;
  Array array{rows, cols};
  std::vector<std::uint16_t> codes(array.buffer.bytes() / sizeof(std::uint16_t));
  for (std::uint16_t& code : codes) code = std::bit_cast<std::uint32_t>((random() % 257) / 128.0F - 1) >> 16;
  array.buffer.upload(codes.data(), array.buffer.bytes());
  return array;
}

/// Returns a function that gives the elements of a * b^T.
inline auto product(const Array& a, const Array& b) {
  return [left = a.download(), right = b.download()](int row, int col) {
    double sum = 0;
    for (int k = 0; k < left.cols; ++k) sum += left(row, k) * right(col, k);
    return sum;
  };
}

inline double silu(double x) { return x / (1 + std::exp(-x)); }

inline constexpr double kExactly = 0;
inline constexpr double kAsBf16Rounds = 1.0 / 256;

/// Throws unless each element is within tolerance * (1 + |expected|). A NaN, such as an element that no thread wrote on
/// the simulator, never is.
inline void check(const Array& result, const std::function<double(int, int)>& expected, double tolerance) {
  const Values values = result.download();
  for (int row = 0; row < result.rows; ++row) {
    for (int col = 0; col < result.cols; ++col) {
      const double wanted = expected(row, col);
      if (std::abs(values(row, col) - wanted) <= tolerance * (1 + std::abs(wanted))) continue;
      throw kachel::Error("element [" + std::to_string(row) + ", " + std::to_string(col) + "] is " +
                          std::to_string(values(row, col)) + ", not " + std::to_string(wanted));
    }
  }
}

/// Returns the exit code: 0, 1 for a wrong result or a fault, and 77 if the step needs a GPU that is not there.
inline int run_step(const std::function<void()>& step) {
  try {
    step();
    std::puts("The result is right.");
    return 0;
  } catch (const kachel::Unavailable& missing) {
    std::fprintf(stderr, "Skipped: %s\n", missing.what());
    return 77;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

}  // namespace tutorial
