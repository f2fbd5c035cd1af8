// The launches of moe: the sort, the two products, and the sum over each token's slots.
#include "ops/moe/layer.hpp"

#include <set>

#include "kachel/ops/moe/combine_arguments.hpp"
#include "kachel/ops/moe/spread_arguments.hpp"
#include "ops/gemm/plan.hpp"
#include "ops/moe/sort.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(CombineConfig, KACHEL_FACT(type), KACHEL_FACT(weight), KACHEL_FACT(vectors))
KACHEL_FIELDS(SpreadConfig, KACHEL_FACT(type))

namespace {

/// More tokens than fit this much scratch go in slices, which are still large enough to lose no speed.
constexpr std::size_t kMostScratchOfALayer = std::size_t{1} << 30;
constexpr std::int64_t kMostUnsortedIds = 64;

struct CombineKernels {
  using Config = CombineConfig;

  static KernelSource source(const Config& config) {
    return kernel_source({"moe_combine", "ops/moe/combine.hpp", "CombineKernel<chosen()>"}, config);
  }
};

struct SpreadKernels {
  using Config = SpreadConfig;

  static KernelSource source(const Config& config) {
    return kernel_source({"moe_spread", "ops/moe/spread.hpp", "SpreadKernel<chosen()>"}, config);
  }
};

/// Each has a row for each token.
struct Tokens {
  Matrix x;
  Matrix scales;
  Matrix ids;
  Matrix weights;
  Matrix out;

  std::int64_t count() const { return out.rows; }

  Tokens slice(std::int64_t first, std::int64_t rows) const {
    const auto part = [&](const Matrix& matrix) { return rows_from(matrix, first, rows); };
    return {part(x), part(scales), part(ids), part(weights), part(out)};
  }
};

/// The sort saves reading an expert's weights again for each further token that names it. A few tokens seldom share
/// one, and then its launch costs more than that.
bool sorting_pays(const Weight& w1, const Weight& w2, const ConstMatrix& ids, const Hardware& hardware) {
  constexpr double kSecondsOfASort = 3e-6;
  const std::int64_t places = ids.rows * ids.cols;
  if (places > kMostUnsortedIds || w1.is_permuted() || w2.is_permuted()) return places > 0;
  const auto experts = static_cast<double>(w1.shape.experts);
  const double chance = std::min(static_cast<double>(ids.cols) / experts, 1.0);
  const double repeats = static_cast<double>(places) - experts * (1 - std::pow(1 - chance, ids.rows));
  const double bytes_each = static_cast<double>(w1.offsets.end + w2.offsets.end) / experts;
  return repeats * bytes_each > kSecondsOfASort * hardware.bytes_per_second;
}

/// The steps for some tokens, and the arrays between them.
class Layer {
 public:
  Layer(Launcher& launcher, const Moe& call, const Tokens& tokens, Weight& w1, Weight& w2)
      : launcher_(launcher),
        call_(call),
        tokens_(tokens),
        w1_(w1),
        w2_(w2),
        places_(tokens.count() * call.slots()),
        sorts_(sorting_pays(w1, w2, tokens.ids, launcher.hardware())) {
    lay_out(imagined_address(0));
    if (sorts_) step_bytes_ = sort_scratch_bytes(places_, call.experts());
    for (const Call& product : {first_product(), second_product()}) {
      if (is_empty(product)) continue;
      // This also refuses constraints that fit no kernel, before anything has been launched.
      step_bytes_ = std::max(step_bytes_, wanted_scratch(launcher, product));
    }
  }

  std::size_t scratch_bytes() const { return array_bytes_ + step_bytes_; }

  void launch(void* scratch) {
    lay_out(scratch);
    launcher_.allow(w2_.region(false));
    if (!sorts_) prefetch_w2(first_.parts);
    void* const for_steps = advanced(scratch, static_cast<std::int64_t>(array_bytes_), Type::uint8);
    Launcher sorter = launcher_.within(for_steps, step_bytes_, "");
    if (sorts_) launch_sort(sorter, tokens_.ids, {strided(order_), strided(offsets_), strided(inverse_)});
    if (spreads()) launch_spread(tokens_.x, spread_x_);
    if (spreads() && call_.x_scales) launch_spread(tokens_.scales, spread_scales_);
    Launcher multiplier = launcher_.within(for_steps, step_bytes_, launcher_.constraints());
    for (const Call& product : {first_product(), second_product()}) {
      if (!is_empty(product)) launch_packed(multiplier, product);
    }
    launch_combine();
  }

 private:
  static bool is_empty(const Call& product) { return product.c.rows == 0 || product.c.cols == 0; }

  bool spreads() const { return w1_.index_rows() > 1; }

  void lay_out(void* scratch) {
    constexpr std::int64_t kLineBytes = 128;
    array_bytes_ = 0;
    const auto take = [&](Type type, std::int64_t rows, std::int64_t cols) {
      const std::int64_t pitch = round_up(cols * bytes_of(type), kLineBytes);
      void* const data = advanced(scratch, static_cast<std::int64_t>(array_bytes_), Type::uint8);
      array_bytes_ += rows * pitch;
      return Matrix{data, type, call_.out.device, rows, cols, pitch / bytes_of(type)};
    };
    order_ = take(Type::int32, sorts_ ? 1 : 0, places_);
    inverse_ = take(Type::int32, sorts_ ? 1 : 0, places_);
    offsets_ = take(Type::int32, sorts_ ? 1 : 0, call_.experts());
    hidden_ = take(call_.hidden_type(), places_, w2_.info.k);
    results_ = take(call_.out.type, places_, w2_.info.n);
    if (spreads()) spread_x_ = take(tokens_.x.type, places_, tokens_.x.cols);
    if (spreads() && call_.x_scales) spread_scales_ = take(tokens_.scales.type, places_, tokens_.scales.cols);
    first_ = routed(sorts_ ? Routing::by_order : Routing::by_id, call_.slots());
    second_ = routed(Routing::by_id, 1);
  }

  Layered routed(Routing routing, std::int64_t sharers) const {
    const Routes routes{strided(sorts_ ? order_ : tokens_.ids), Divisor::of(std::max<int>(call_.slots(), 1)),
                        Divisor::of(std::max<int>(sharers, 1)), w1_.shape.experts};
    return {.routing = routing, .parts = {.routes = routes}};
  }

  void prefetch_w2(LayerParts& parts) const {
    constexpr double kMostBytes = 16 << 20;
    const auto experts = static_cast<double>(w2_.shape.experts);
    const double wanted = static_cast<double>(w2_.offsets.end) / experts * static_cast<double>(places_);
    for (int part = 0; part < kPartCount; ++part) {
      const PackedArray array = w2_.part(part);
      const i64 each =
          i64{w2_.packing.form(static_cast<Part>(part)).bytes()} * array.units * (array.slabs / w2_.shape.experts);
      const auto bytes = static_cast<int>(static_cast<double>(each) * std::min(kMostBytes / wanted, 1.0));
      parts.next[part] = {static_cast<const char*>(array.data), each, each % 16 == 0 ? bytes / 16 * 16 : 0};
    }
  }

  Call with_routes(Call product, const Layered* layered) const {
    if (sorts_) product.offsets = ConstVector{offsets_.data, Type::int32, offsets_.device, offsets_.cols};
    product.layered = layered;
    return product;
  }

  Call first_product() const {
    if (spreads()) return with_routes(call_.product_of(w1_, spread_x_, hidden_, spread_scales_), nullptr);
    return with_routes(call_.product_of(w1_, tokens_.x, hidden_, tokens_.scales), &first_);
  }

  Call second_product() const {
    return with_routes(call_.second_product().product_of(w2_, hidden_, results_, {}), sorts_ ? nullptr : &second_);
  }

  void launch_spread(const Matrix& from, const Matrix& to) const {
    launcher_.launch(launcher_.plan<SpreadKernels>({type_of_size(bytes_of(to.type))}),
                     {.blocks = places_, .threads = SpreadArguments::kThreads, .overlap = true},
                     SpreadArguments{strided(from), strided(to), first_.parts.routes});
  }

  void launch_combine() const {
    const std::int64_t run = CombineArguments::kRunBytes / bytes_of(results_.type);
    const std::int64_t pieces = ceil_div(results_.cols, run * CombineArguments::kThreads);
    CombineArguments arguments{.rows = strided(results_),
                               .ids = strided(tokens_.ids),
                               .weights = strided(tokens_.weights),
                               .row_of = {inverse_.data, 0, 0, call_.slots()},
                               .out = strided(tokens_.out),
                               .pieces = Divisor::of(static_cast<int>(pieces)),
                               .experts = w1_.shape.experts};
    arguments.rows.cols = static_cast<int>(round_up(results_.cols, run));
    arguments.rows.row_stride = results_.row_stride;
    arguments.row_of.rows = sorts_ ? arguments.ids.rows : 0;
    arguments.row_of.cols = arguments.ids.cols;
    const bool vectors = widest_access(ConstTensor(ConstMatrix(tokens_.out))) >= CombineArguments::kRunBytes;
    launcher_.launch(launcher_.plan<CombineKernels>({results_.type, call_.weights.type, vectors}),
                     {.blocks = tokens_.count() * pieces, .threads = CombineArguments::kThreads, .overlap = true},
                     arguments);
  }

  Launcher& launcher_;
  const Moe& call_;
  Tokens tokens_;
  Weight& w1_;
  Weight& w2_;
  std::int64_t places_;
  bool sorts_;
  Matrix order_, inverse_, offsets_, hidden_, results_, spread_x_, spread_scales_;
  Layered first_, second_;
  std::size_t array_bytes_ = 0;
  std::size_t step_bytes_ = 0;  ///< This much follows the arrays, for whichever step runs.
};

void launch_in_slices(Launcher& launcher, const Moe& call, const Tokens& tokens, Weight& w1, Weight& w2) {
  const auto layer_at = [&](std::int64_t first, std::int64_t rows) {
    return Layer(launcher, call, tokens.slice(first, rows), w1, w2);
  };
  const std::size_t limit = std::min(launcher.scratch_limit(), kMostScratchOfALayer);
  std::int64_t rows = std::clamp<std::int64_t>(kMostIds / std::max<std::int64_t>(call.slots(), 1), 1, tokens.count());
  std::size_t bytes = 0;
  // The first slice wants the most scratch, but the constraints must suit the last one too.
  while ((bytes = layer_at(0, rows).scratch_bytes()) > limit && rows > 1) rows = ceil_div<std::int64_t>(rows, 2);
  if (tokens.count() % rows > 0) bytes = std::max(bytes, layer_at(tokens.count() / rows * rows, rows).scratch_bytes());
  void* const scratch = launcher.scratch(bytes);
  if (scratch == nullptr && bytes > 0) {
    throw BadCall("workspace is missing or too small. Give as much as moe_workspace_bytes asks for");
  }
  for (std::int64_t first = 0; first < tokens.count(); first += rows) layer_at(first, rows).launch(scratch);
}

}  // namespace

void Moe::launch(Launcher& launcher) const {
  const WeightOfCall first(w, launcher.hardware());
  const WeightOfCall second(w2, launcher.hardware());
  const Tensor scales = x_scales ? scales_of_rows() : Tensor();
  // The first tensor gives the loops their extents, and only this one is sure to have elements.
  const std::array<const Tensor*, 5> tensors{&out, &x, x_scales ? &scales : nullptr, &ids, &weights};
  for_each_matrix(launcher, tensors, [&](Launcher& each, const std::array<Matrix, 5>& m) {
    launch_in_slices(each, *this, {m[1], m[2], m[3], m[4], m[0]}, *first, *second);
  });
}

std::vector<KernelSource> Moe::kernels_for_other_sizes(const Hardware& hardware, std::string_view constraints) const {
  std::vector<KernelSource> sources;
  const auto add = [&](std::int64_t tokens) {
    Moe sized = *this;
    for (Array* array : {&sized.x, &sized.x_scales, &sized.ids, &sized.weights, &sized.out}) {
      if (!*array) continue;
      *array = Sampler::array(array->type, {tokens, array->rank() == 0 ? 1 : array->shape.back()});
      array->device = x.device;
    }
    std::ranges::move(rehearse(sized, hardware, constraints).kernels(), std::back_inserter(sources));
  };
  if (slots() == 0) return sources;
  // Plans are made for each number of ids that is not sorted, and then for the coarse sizes of an expert's share.
  std::set<std::int64_t> counts;
  for (std::int64_t tokens = 1; tokens * slots() <= kMostUnsortedIds + slots(); ++tokens) counts.insert(tokens);
  for (std::int64_t m = 0; m < coarse_m(kLargestDimension); m = coarse_m(m + 1)) {
    if (m < experts()) counts.insert(m / slots() + 1);
    counts.insert(std::min(m * experts(), kMostIds) / slots() + 1);
  }
  for (const std::int64_t tokens : counts) add(tokens);
  return sources;
}

}  // namespace kachel::detail::op
