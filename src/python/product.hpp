// numpy.matmul's shapes and broadcasting, as the fewest calls of the host interface's matmul.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kachel/kachel.hpp"
#include "python/view.hpp"

namespace kachel::detail::python {

/// The shape of a @ b. Throws BadCall, in the terms of the operands' own shapes, if there is none.
Extents product_shape(const View& a, const View& b);

/// A dimension of the result, and how many elements one step along it moves in each array.
struct Axis {
  std::int64_t extent = 1;
  std::int64_t a_stride = 0;
  std::int64_t b_stride = 0;
  std::int64_t out_stride = 0;
};

/// Holds addresses only, so the arrays must outlive it.
class Product {
 public:
  /// `out` has the shape that product_shape gives. The options' batch and workspace are set here.
  Product(const View& a, const View& b, const View& out, MatmulOptions options);

  /// Each call of the library checks only its own part of `out` for overlap.
  std::int64_t calls() const;
  /// Enough for every call, since they run one after another.
  std::size_t workspace_bytes() const;
  /// If it throws BadCall, nothing has been written.
  void run(const View* workspace) const;

 private:
  struct Operands {
    ConstMatrix a;
    ConstMatrix b;
    Matrix out;
  };

  Operands operands_of(std::int64_t call) const;
  void check_every_plan(const MatmulOptions& options) const;

  Operands first_;
  MatmulOptions options_;
  std::vector<Axis> loops_;
};

}  // namespace kachel::detail::python
