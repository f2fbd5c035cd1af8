// The entry of matmul, which grouped_matmul uses for each of its products.
#pragma once

#include "op/entry.hpp"
#include "ops/gemm/config_text.hpp"
#include "ops/gemm/launch.hpp"

namespace kachel::detail::op {

/// The arguments that all products of a grouped_matmul share.
struct MatmulSettings {
  Activation activation = Activation::none;
  float alpha = 1;
  float beta = 0;
  std::optional<Type> out_dtype = {};
  bool fast_math = false;

  using Config = kachel::Config;

  static MatmulSettings of(const MatmulOptions& options) {
    return {options.activation, options.alpha, options.beta, {}, options.fast_math};
  }

  /// Appends these to an entry's arrays.
  static Parameters after(Parameters arrays);

  /// Checks the types of a product whose sums have k terms, and returns the result's.
  Type checked_type(const Array& a, const Array& b, const Array& bias, const Array& out, std::int64_t k) const;

  ProductPrecision precision_of(const Array& a, const Array& b, const Array& out, std::int64_t k) const;

  /// Checks one product, whose shapes and broadcasting are those of numpy.matmul, and defines `out`.
  void check_product(Results& results, const Array& a, const Array& b, const Array& bias, Array& out) const;

  /// The product of the first matrices of the three arrays.
  Call first_product(const Array& a, const Array& b, const Array& bias, const Array& out) const;

  ExpectedRow expected_row(const Array& a, const Array& b, const Array& bias, const Array& out,
                           const Extents& index) const;

  double bound_of_product(const Array& a, const Array& b, const Array& out) const {
    return op::error_bound({is_half(b.type) ? b.type : a.type, out.type, fast_math, a.shape.back()});
  }
};

struct Matmul : MatmulSettings {
  Array a;
  Array b;
  Array bias = {};
  Array out = {};
  /// The caller has spelt out a Batch, which is then launched as one even where its rows could be merged.
  bool keeps_batch = false;
  ElementFunction prologue_a = {};
  ElementFunction prologue_b = {};
  ElementFunction epilogue = {};
  ArrayList prologue_a_inputs = {};
  ArrayList prologue_b_inputs = {};
  ArrayList epilogue_inputs = {};

  static constexpr std::string_view kName = "matmul";

  static Parameters parameters();
  void check(Results& results);
  void launch(Launcher& launcher) const;
  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    return expected_row(a, b, bias, out, index);
  }
  double operations() const;
  double error_bound() const { return bound_of_product(a, b, out); }
  static Matmul sample(Sampler& draw);

  /// Makes one launch of as many of the batch's dimensions as it can, and leaves the others in `loops`.
  Call merged_product(Walks& loops) const;
};

}  // namespace kachel::detail::op
