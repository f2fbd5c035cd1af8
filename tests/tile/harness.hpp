// Runs kernels that are written in the tile layer on matrices. Many share one compilation, since each takes a second.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kachel/core/array.hpp"
#include "kachel/core/descriptor.hpp"
#include "support/target.hpp"

namespace kachel::detail::test {

/// How a matrix lies in memory: in lines along an axis.
struct Storage {
  Axis along = Axis::col;
  int gap = 0;     ///< elements between two lines
  int stride = 1;  ///< within a line
};

struct Matrix {
  Type type = Type::fp32;
  Coord shape = {};
  Storage storage = {};
  std::vector<u32> codes = {};  ///< row after row, whatever the storage

  bool contains(int row, int col) const { return row >= 0 && row < shape.row && col >= 0 && col < shape.col; }
  /// Zero outside, as a guarded view reads it.
  u32 code(int row, int col) const { return contains(row, col) ? codes[row * shape.col + col] : 0; }
  float value(int row, int col) const { return decode(type, code(row, col)); }
};

/// What an output holds where no kernel wrote.
u32 unwritten(Type type);

Matrix make_matrix(Type type, Coord shape, const std::function<u32(int, int)>& code, Storage storage = {});
Matrix random_codes(Type type, Coord shape, Storage storage = {});
/// Whole numbers from -4 to 4, whose products and sums are exact in fp32.
Matrix small_integers(Type type, Coord shape, u32 seed);
/// What a window of this shape reads.
Matrix window_of(const Matrix& matrix, Coord origin, Coord shape);
/// a x transpose(b) x factor, in fp32.
Matrix product(const Matrix& a, const Matrix& b, float factor = 1);

/// A matrix in a target's memory, with 0xff bytes all around it and in its gaps.
class DeviceMatrix {
 public:
  DeviceMatrix(Target& target, const Matrix& matrix);

  StridedArray array() const;
  Region region(bool writable) const;
  /// Fails the test if anything but the elements has changed.
  Matrix download() const;

 private:
  Matrix matrix_;
  DeviceArray<u8> bytes_;
};

/// A matrix like this one, for a kernel to fill.
Matrix blank_like(const Matrix& matrix);

enum class Match : u8 {
  bits,
  bits_or_nan,  ///< any NaN stands for any other
  value,        ///< and -0 for 0
};

testing::AssertionResult matches(const Matrix& got, const Matrix& expected, Match match = Match::bits);

/// Device functions `void (const Arguments&)`. The text can use what harness.cpp's prelude defines.
struct Kernels {
  std::string text;
  std::vector<std::string> functions;
  Arch needs = Arch::sm80;  ///< sm80 stands for any of NVIDIA's
  bool portable = false;    ///< with KACHEL_TEST_ALL, they are for AMD's targets too

  KernelSource source() const;
};

/// The functions of a table of cases.
template <class Cases>
std::vector<std::string> functions_of(const Cases& cases) {
  std::vector<std::string> functions;
  functions.reserve(cases.size());
  for (const auto& each : cases) functions.push_back(each.function);
  return functions;
}

struct Call {
  std::string function;
  int blocks = 1;
  int threads = 128;
  int cluster = 1;
  Matrix in = {};
  Matrix other = {};
  Matrix annex = {};  ///< zero points or metadata
  Coord in_origin = {};
  Coord out_origin = {};
  Coord step = {};
  bool flag = false;
  std::optional<TensorMapSpec> in_map = {};  ///< `data` stays empty
  std::optional<TensorMapSpec> out_map = {};
  /// Makes the kernel's descriptor, once `in`, `other` and the output lie in the target's memory.
  std::function<Descriptor(const StridedArray&, const StridedArray&, const StridedArray&)> describe = {};
};

/// Runs the call on each test target that has the instructions, under each completion. Skips the test if there is none.
void expect_output(const Kernels& kernels, const Call& call, const Matrix& expected, Match match = Match::bits);

/// Compiles with NVRTC, or clang for AMD, and expects that no tile has left the registers. Skips the test without it.
void expect_compiles_for_gpus(const KernelSource& source, Arch needs = Arch::sm80);

/// For each GPU that they are for.
void expect_compiles_for_gpus(const Kernels& kernels);

inline const auto kAmdArchs = testing::Values(Arch::gfx942, Arch::gfx950, Arch::gfx1201);
inline std::string name_of_arch(const testing::TestParamInfo<Arch>& info) { return traits_of(info.param).name; }

}  // namespace kachel::detail::test
