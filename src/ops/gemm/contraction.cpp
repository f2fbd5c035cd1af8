#include "ops/gemm/contraction.hpp"

#include "op/axes.hpp"
#include "op/loops.hpp"
#include "ops/elementwise/map.hpp"
#include "ops/gemm/copies.hpp"
#include "ops/gemm/launch.hpp"
#include "ops/gemm/plan.hpp"

namespace kachel::detail::op {
namespace {

bool is_contiguous(const Walks& walks, std::size_t array) {
  return std::ranges::any_of(walks, [array](const Walk& walk) { return walk.strides[array] == 1; });
}

double steps(const Walks& walks) { return static_cast<double>(count_steps(walks)); }

/// Whether the product takes longer than its launch, by its arithmetic or by its bytes.
bool is_large(const Contraction& c) {
  const double elements = (steps(c.m) + steps(c.n)) * steps(c.k) + steps(c.m) * steps(c.n);
  return steps(c.batch) * std::max(steps(c.m) * steps(c.n) * steps(c.k) / 0x1p32, elements / 0x1p23) >= 1;
}

/// Leaves one walk to each axis, if the others make a few large products. TMA can load those, unlike a view.
Walks take_loops(Contraction& axes) {
  constexpr std::int64_t kMostLoops = 32;
  constexpr std::int64_t kLongSide = 256;
  if (axes.k.size() > 1) return {};
  Contraction plain = axes;
  for (Walks* axis : {&plain.m, &plain.n}) {
    for (; axis->size() > 1; axis->pop_back()) plain.batch.push_back(axis->back());
  }
  const Walk longest = take_longest(plain.batch);
  const Walks loops = std::exchange(plain.batch, {longest});
  const bool fills_tiles = count_steps(plain.m) >= std::min(count_steps(axes.m), kLongSide) &&
                           count_steps(plain.n) >= std::min(count_steps(axes.n), kLongSide);
  if (!fills_tiles || !(loops.empty() || (count_steps(loops) <= kMostLoops && is_large(plain)))) return {};
  axes = plain;
  return loops;
}

/// Gives an array as a batch of matrices. If it needs a view, that is made, and the matrices have only their shape.
Matrices matrices_of(const ConstTensor& array, std::size_t which, const Walks& rows, const Walks& cols,
                     const Walks& batch, std::optional<TensorDescriptor>& view) {
  const auto is_even = [which](const Walks& walks) {
    const auto breaks = [which](const Walk& fast, const Walk& slow) {
      return slow.strides[which] != fast.strides[which] * fast.extent;
    };
    return std::ranges::adjacent_find(walks, breaks) == walks.end();
  };
  if (!is_even(rows) || !is_even(cols) || !is_even(batch)) view = describe_axes(array, which, rows, cols, batch);
  const auto stride = [&](const Walks& walks) { return view || walks.empty() ? 0 : walks[0].strides[which]; };
  const Tensor line(const_cast<void*>(array.data), array.type, array.device, {count_steps(cols)}, {stride(cols)});
  return {ConstMatrix(matrix_in(line, 0, 0, count_steps(rows), stride(rows))), count_steps(batch), stride(batch)};
}

/// Holds a call of the GEMM, and the views that it points to.
struct Product {
  Product(const Contraction& axes, const ContractedArrays& arrays, bool fast_math)
      : call{.a = matrices_of(arrays[kA], kA, axes.m, axes.k, axes.batch, views[kA]),
             .b = matrices_of(arrays[kB], kB, axes.n, axes.k, axes.batch, views[kB]),
             .c = matrices_of(arrays[kOut], kOut, axes.m, axes.n, axes.batch, views[kOut]),
             .k = count_steps(axes.k),
             .batches = count_steps(axes.batch),
             .fast_math = fast_math} {
    const auto address = [](const auto& view) { return view ? &*view : nullptr; };
    call.views = {address(views[kA]), address(views[kB]), address(views[kOut])};
  }

  Product(const Product&) = delete;
  Product& operator=(const Product&) = delete;

  std::array<std::optional<TensorDescriptor>, 3> views;
  Call call;
};

/// A view without whole vectors is loaded ten times as slowly, and again for each tile across.
bool copy_pays(const std::optional<TensorDescriptor>& view, const Matrices& operand, std::int64_t across) {
  return view && std::max(view->vector_bytes(Axis::row), view->vector_bytes(Axis::col)) < 16 &&
         aligning_pays(
             static_cast<double>(operand.rows) * static_cast<double>(operand.cols) * static_cast<double>(operand.count),
             across);
}

/// Makes an operand a dense, K-major batch of matrices in the scratch.
struct OperandCopy {
  /// Gives the axes the copy's strides.
  OperandCopy(const ConstTensor& operand, std::size_t array, Contraction& axes)
      : which(array), from(operand), to(operand) {
    from.shape = from.strides = to.strides = {};
    for (Walks* axis : {&axes.k, which == kA ? &axes.m : &axes.n, &axes.batch}) {
      for (Walk& walk : *axis) {
        to.strides.push_back(count_elements(from.shape));
        from.strides.push_back(std::exchange(walk.strides[which], to.strides.back()));
        from.shape.push_back(walk.extent);
      }
    }
    to.shape = from.shape;
  }

  /// It is only exact up to what the scratch could hold.
  std::size_t bytes() const {
    return round_up<std::size_t>(std::min<std::size_t>(count_elements(to.shape), kMostScratch + 1) * bytes_of(to.type),
                                 256);
  }

  std::size_t which;
  Array from;
  Array to;
};

/// Returns false if no copy pays, or if the call has too little scratch.
bool launch_with_copies(Launcher& launcher, const Product& direct, Contraction axes, ContractedArrays arrays) {
  const Call& call = direct.call;
  std::vector<OperandCopy> copies;
  if (copy_pays(direct.views[kA], call.a, call.c.cols)) copies.emplace_back(arrays[kA], kA, axes);
  if (copy_pays(direct.views[kB], call.b, call.c.rows)) copies.emplace_back(arrays[kB], kB, axes);
  const auto place_in = [&](void* scratch) {
    std::size_t bytes = 0;
    for (OperandCopy& copy : copies) {
      arrays.at(copy.which).data = copy.to.data = static_cast<char*>(scratch) + bytes;
      bytes += copy.bytes();
    }
    return bytes;
  };
  const std::size_t copied = place_in(imagined_address(0));
  const std::size_t limit = std::min(launcher.scratch_limit(), kMostScratch);
  if (copies.empty() || copied > limit) return false;
  const std::size_t rest =
      std::min(wanted_scratch(launcher, Product(axes, arrays, call.fast_math).call), limit - copied);
  auto* const scratch = static_cast<char*>(launcher.scratch(copied + rest));
  if (scratch == nullptr) return false;
  place_in(scratch);
  Launcher copying = launcher.within(nullptr, 0, "");
  for (const OperandCopy& copy : copies) launch_copy(copying, copy.from, copy.to);
  Launcher multiplying = launcher.within(scratch + copied, rest, launcher.constraints());
  launch_gemm(multiplying, Product(axes, arrays, call.fast_math).call);
  return true;
}

}  // namespace

Contraction::Contraction(const std::vector<Equation::Index>& kept, const std::vector<Equation::Index>& summed) {
  const auto walk_of = [](const Equation::Index& index) {
    return Walk{index.extent, {index.strides[kA], index.strides[kB], index.strides[kOut]}};
  };
  for (const auto& index : kept) {
    add_merged(index.strides[kB] == 0 ? m : index.strides[kA] == 0 ? n : batch, walk_of(index));
  }
  for (const auto& index : summed) add_merged(k, walk_of(index));
  if (count_steps(k) == 0) k = {Walk{.extent = 0}};
  // An axis follows the operand that is contiguous along it, as loads count for more than stores.
  std::ranges::sort(m, {}, by_strides_of(is_contiguous(m, kA) ? kA : kOut));
  std::ranges::sort(n, {}, by_strides_of(is_contiguous(n, kB) ? kB : kOut));
  std::ranges::sort(k, {}, by_strides_of(is_contiguous(k, kA) ? kA : kB));
  std::ranges::sort(batch, {}, by_strides_of(kOut));
}

void launch_contraction(Launcher& launcher, Contraction axes, const ContractedArrays& arrays, bool fast_math) {
  const Walks loops = take_loops(axes);
  Product product(axes, arrays, fast_math);
  // Loops leave no view, and so nothing to copy.
  if (launch_with_copies(launcher, product, axes, arrays)) return;
  launch_each_step(launcher, loops, [&](Launcher& each, const Steps& offsets) {
    const auto start = [&](std::size_t which) {
      return advanced(arrays.at(which).data, offsets[which], arrays.at(which).type);
    };
    product.call.a.data = start(kA);
    product.call.b.data = start(kB);
    product.call.c.data = start(kOut);
    launch_gemm(each, product.call);
  });
}

}  // namespace kachel::detail::op
