// What the entries of a decoder's products share.
#pragma once

#include "kachel/host/decoder.hpp"
#include "ops/gemm/linear_entry.hpp"

namespace kachel::detail::op {

/// x is a matrix, which may be the values of a Normalized.
struct DecoderProduct : LinearCall {
  Array x_squares = {};
  float x_eps = 0;

  /// Gives the parameters from x to the bias, and then the others.
  static Parameters parameters_with(const Parameters& others);
  static DecoderProduct of(const ConstMatrix& x, const PackedWeight& weight, const LinearOptions& options);
  static DecoderProduct of(const Normalized& x, const PackedWeight& weight, const LinearOptions& options);
  static DecoderProduct sample(Sampler& draw, const WeightInfo& info, bool normalized);

  void check_product(Type result);
  /// Launches the product for some rows. `layered` has its tail.
  void launch_rows(Launcher& launcher, const Matrix& c, Layered layered, std::int64_t first = 0) const;
  /// Returns the linear's result for a row, before any tail, or some of its columns.
  ExpectedRow expected_row(std::int64_t row, std::int64_t first = 0, std::int64_t count = kLargestDimension) const;
  std::optional<double> sample_value(const Array& input, std::int64_t index, double uniform) const;

  /// Lists the kernels of the entry's call for each planned number of rows. `by_rows` are the arrays that have those.
  template <class Entry>
  static std::vector<KernelSource> kernels_for_rows(const Entry& call, std::initializer_list<Array Entry::*> by_rows,
                                                    const Hardware& hardware, std::string_view constraints,
                                                    std::int64_t fewest = 8, std::int64_t most = 64) {
    std::vector<KernelSource> sources;
    for (std::int64_t rows = fewest; rows <= most; rows += 8) {
      Entry sized = call;
      for (Array* array : {&sized.x, &sized.x_scales, &sized.x_squares}) give_rows(*array, rows);
      for (Array Entry::* member : by_rows) give_rows(sized.*member, rows);
      std::ranges::move(rehearse(sized, hardware, constraints).kernels(), std::back_inserter(sources));
    }
    return sources;
  }

 private:
  static void give_rows(Array& array, std::int64_t rows);
};

inline Matrix matrix_of(const Array& array) { return array ? *as_one_matrix(array) : Matrix{}; }

/// Shows a vector as a column.
FloatArray float_column(const Array& vector);

/// Throws BadCall if the options have what a product with a tail cannot do.
void check_plain(const LinearOptions& options);

}  // namespace kachel::detail::op
