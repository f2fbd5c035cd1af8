// What PyTorch's operators need in order to pass a packed weight as its bytes and a text.
#include <fmt/format.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "op/check.hpp"
#include "ops/weight/weight.hpp"
#include "python/bindings.hpp"

namespace kachel::detail::python {
namespace {

using namespace nb::literals;

WeightInfo weight_info(Format format, const Integers& shape, bool gated, bool two_level) {
  return {.format = format,
          .n = shape.at(shape.size() - 2),
          .k = shape.back(),
          .experts = shape.size() == 3 ? std::optional(shape[0]) : std::nullopt,
          .gated = gated,
          .two_level = two_level};
}

std::string layout_of(const PackedWeight& weight) {
  const Weight& w = weight.internals();
  const Packing& p = w.packing;
  return fmt::format("{},{},{},{},{},{},{},{},{},{},{},{}", traits_of(p.arch).name, name_of(p.scale), p.scale_group,
                     p.scale_rows, p.zeros, p.sparse, w.shape.group_rows, w.has_row_scales, w.is_permuted(),
                     w.index_rows(), w.shape.packed_k, w.offsets.end);
}

PackedWeight weight_at(const View& bytes, const PackedWeight& like, std::uintptr_t stream) {
  check_type("w", bytes.type(), {Type::uint8});
  check_shape("w", bytes.tensor(), {static_cast<std::int64_t>(like.bytes())}, "as it holds a packed weight's bytes");
  if (bytes.strides()[0] != 1) throw BadCall("w holds a packed weight's bytes, and has gaps. Make it contiguous");
  const auto borrow = [&](std::size_t /*bytes*/) { return std::shared_ptr<void>(bytes.data(), [](void*) {}); };
  const WeightPlan& plan = like.internals();
  const auto weight = std::make_shared<Weight>(plan, *like.internals().target, borrow);
  // The values have not been surveyed, and the late way takes any.
  weight->for_bf16.earliest = weight->for_fp16.earliest = Scaling::late;
  if (plan.info.format == Format::mxfp4) weight->for_fp8.earliest = Scaling::late;
  // A kernel may read a weight before the kernel ahead of it has ended, and that may be the one which made this copy.
  // So an empty launch goes between them, as it does after pack.
  const Type source = is_narrow(weight->packing.codes) ? Type::uint8 : weight->packing.codes;
  weight->launch(pack_source(weight->packing, source), {.phase = PackArguments::Phase::nothing}, {}, stream_at(stream));
  return PackedWeight(weight);
}

}  // namespace

void bind_weight_forms(nb::module_& module) {
  module.def("weight_info", &weight_info, "format"_a, "shape"_a, "gated"_a, "two_level"_a);
  module.def("layout_of", &layout_of, "weight"_a,
             "Two weights of one format, shape and gating have the same text if a product reads their bytes alike.");
  module.def("weight_at", &weight_at, "memory"_a, "like"_a, "stream"_a, nb::keep_alive<0, 1>(),
             "The weight in a copy of the bytes of `like`, or of another with its layout. It serves only products.");
}

}  // namespace kachel::detail::python
