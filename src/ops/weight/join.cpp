// Implements stack() and concat(). The weights are unpacked to their codes and scales, below each other, and those are
// packed again.
#include "kachel/host/join.hpp"

#include <fmt/format.h>

#include <numeric>

#include "kachel/host/map.hpp"
#include "op/check.hpp"
#include "ops/weight/weight.hpp"

namespace kachel {
namespace detail {
namespace {

using Weights = std::vector<PackedWeight>;

std::int64_t experts_of(const PackedWeight& weight) { return weight.info().experts.value_or(1); }

/// Returns a row of K for each expert, also where the groups simply follow each other.
std::vector<std::int32_t> group_index_of(const PackedWeight& weight) {
  const std::span<const std::int32_t> own = weight.group_index();
  const std::int64_t k = weight.info().k;
  std::vector<std::int32_t> index(experts_of(weight) * k);
  for (std::int64_t i = 0; i < std::ssize(index); ++i) {
    index[i] =
        own.empty() ? static_cast<std::int32_t>(i % k / weight.internals().shape.group_size) : own[i % std::ssize(own)];
  }
  return index;
}

bool any_has_group_index(const Weights& weights) {
  return std::ranges::any_of(weights, [](const PackedWeight& weight) { return !weight.group_index().empty(); });
}

std::vector<std::int32_t> stacked_group_index(const Weights& weights) {
  std::vector<std::int32_t> index;
  if (!any_has_group_index(weights)) return index;
  for (const PackedWeight& weight : weights) std::ranges::copy(group_index_of(weight), std::back_inserter(index));
  return index;
}

std::vector<std::int32_t> common_group_index(const Weights& weights) {
  if (!any_has_group_index(weights)) return {};
  std::vector<std::int32_t> index = group_index_of(weights[0]);
  for (std::size_t i = 1; i < weights.size(); ++i) {
    if (group_index_of(weights[i]) == index) continue;
    throw BadCall(
        fmt::format("weights[{}] has another group_index than weights[0], and a matrix has one. Keep them apart", i));
  }
  return index;
}

template <class Count>
std::int64_t sum_over(const Weights& weights, const Count& count) {
  return std::transform_reduce(weights.begin(), weights.end(), std::int64_t{0}, std::plus(), count);
}

/// `property` gives what must be equal, as something that can be printed.
template <class Property>
void check_same(const Weights& weights, std::string_view name, const Property& property,
                std::string_view fix = "Pack them alike") {
  for (std::size_t i = 1; i < weights.size(); ++i) {
    if (property(weights[i]) == property(weights[0])) continue;
    throw BadCall(fmt::format("weights[{}] has {} {}, but weights[0] has {}. {}", i, name, property(weights[i]),
                              property(weights[0]), fix));
  }
}

template <class Member>
auto in_info(Member WeightInfo::* member) {
  return [member](const PackedWeight& weight) { return weight.info().*member; };
}

void check_alike(const Weights& weights, Stream stream) {
  if (weights.empty()) throw BadCall("weights is empty. Give one packed weight or more");
  check_same(weights, "the device", [](const auto& weight) { return to_string(weight.device()); }, "Move one of them");
  check_same(weights, "the format", [](const auto& weight) { return std::string_view(name_of(weight.info().format)); });
  check_same(weights, "K", in_info(&WeightInfo::k), "Join weights that take the same inputs");
  check_same(weights, "group_size", in_info(&WeightInfo::group_size));
  check_same(weights, "scales of type",
             [](const auto& weight) { return std::string_view(name_of(weight.info().scale_type)); });
  check_same(weights, "zeros", in_info(&WeightInfo::has_zeros));
  check_same(weights, "sparse", in_info(&WeightInfo::sparse));
  check_same(weights, "groups along K", in_info(&WeightInfo::scale_cols));
  if (weights[0].internals().target->is_capturing(stream)) {
    throw BadCall("stream is being captured, but joining weights waits for it. Join them outside the capture");
  }
}

/// The rows of a scale in the concatenation: the most that never straddle two weights, or two blocks of one.
std::int64_t common_group_rows(const Weights& weights) {
  std::int64_t rows = 0;
  for (const PackedWeight& weight : weights) {
    const WeightInfo& info = weight.info();
    if (info.group_rows > 0) rows = std::gcd(rows, info.group_rows);
    if (info.group_rows < 0 || &weight != &weights.back()) rows = std::gcd(rows, info.n);
  }
  return std::max<std::int64_t>(rows, 1);
}

/// Holds what several weights are made of, in scratch on their device.
class Joiner {
 public:
  /// Afterwards the weights' parts lie below each other, as the experts of one weight do.
  Joiner(const Weights& weights, Stream stream, const Allocator& allocator)
      : weights_(weights),
        like_(weights[0].info()),
        target_(*weights[0].internals().target),
        stream_(stream),
        allocator_(allocator) {
    const Type codes = format_traits(like_.format).codes;
    const auto rows = [&](std::int64_t WeightInfo::* count) {
      return sum_over(weights, [&](const auto& weight) { return experts_of(weight) * weight.info().*count; });
    };
    parts_.codes = matrix(bits_of(codes) < 8 ? Type::uint8 : codes, rows(&WeightInfo::n), like_.k);
    if (like_.group_size != 0)
      parts_.scales = matrix(like_.scale_type, rows(&WeightInfo::scale_rows), like_.scale_cols);
    if (like_.has_zeros) parts_.zeros = matrix(Type::uint8, rows(&WeightInfo::scale_rows), like_.scale_cols);
    if (weights[0].internals().has_global_scales()) parts_.global_scale = matrix(Type::fp32, rows(&WeightInfo::n), 1);
    unpack();
  }
  Joiner(const Joiner&) = delete;
  Joiner& operator=(const Joiner&) = delete;

  /// Brings each expert's rows of all weights together, with a scale for every `group_rows` of them.
  void join_rows(std::int64_t group_rows) {
    const auto codes_of = [](const WeightInfo& info) { return Stretch{info.n, info.n, 1}; };
    const auto scales_of = [group_rows](const WeightInfo& info) {
      const std::int64_t rows = ceil_div(info.n, group_rows);
      return Stretch{info.scale_rows, rows, info.scale_rows > 1 ? info.group_rows / group_rows : rows};
    };
    regroup(parts_.codes, codes_of);
    regroup(parts_.scales, scales_of);
    regroup(parts_.zeros, scales_of);
    regroup(parts_.global_scale, codes_of);
  }

  PackedWeight pack(std::optional<std::int64_t> experts, std::int64_t group_rows, bool gated,
                    std::span<const std::int32_t> index) {
    PackOptions options{.group_rows = group_rows,
                        .scales = parts_.scales,
                        .zeros = parts_.zeros,
                        .experts = experts,
                        .sparse = like_.sparse,
                        .gated = gated,
                        .stream = stream_,
                        .allocator = allocator_,
                        .target = target_.name()};
    if (like_.two_level) options.activations = Type::int8;
    if (like_.group_size != 0) options.group_size = like_.group_size;
    if (parts_.global_scale) options.global_scale = global_scales(experts.value_or(1));
    if (!index.empty()) {
      const Matrix copy = matrix(Type::int32, 1, std::ssize(index));
      target_.upload(copy.data, index.data(), index.size_bytes(), stream_);
      options.group_index = {copy.data, copy.type, copy.device, copy.cols};
    }
    PackedWeight joined = kachel::pack(*parts_.codes, like_.format, options);
    // This waits, as the allocator may hand the scratch to another stream next.
    char byte = 0;
    target_.download(&byte, scratch_.front().get(), 1, stream_);
    return joined;
  }

 private:
  /// An expert's rows of one part of one weight: how many it has, how many it gets, and how often each is repeated.
  struct Stretch {
    std::int64_t from = 0;
    std::int64_t to = 0;
    std::int64_t repeats = 1;
  };

  Matrix matrix(Type type, std::int64_t rows, std::int64_t cols) {
    const auto bytes = static_cast<std::size_t>(std::max<std::int64_t>(rows * cols * bytes_of(type), 1));
    return {scratch_.emplace_back(allocate(target_, allocator_, bytes)).get(), type, target_.device(), rows, cols};
  }

  void unpack() const {
    PlainParts rest = parts_;
    for (const PackedWeight& weight : weights_) {
      const WeightInfo& info = weight.info();
      const std::int64_t experts = experts_of(weight);
      weight.unpack_parts({take(rest.codes, experts * info.n), take(rest.scales, experts * info.scale_rows),
                           take(rest.zeros, experts * info.scale_rows), take(rest.global_scale, experts * info.n)},
                          stream_);
    }
  }

  /// Returns the first rows, and leaves the others.
  static std::optional<Matrix> take(std::optional<Matrix>& rest, std::int64_t rows) {
    if (!rest) return std::nullopt;
    Matrix first = *rest;
    first.rows = rows;
    rest->data = advanced(rest->data, rows * rest->cols, rest->type);
    return first;
  }

  template <class StretchOf>
  void regroup(std::optional<Matrix>& part, const StretchOf& stretch_of) {
    if (!part) return;
    const std::int64_t experts = experts_of(weights_[0]);
    const auto stays = [&](const auto& weight) {
      return stretch_of(weight.info()).from == stretch_of(weight.info()).to;
    };
    if (experts == 1 && std::ranges::all_of(weights_, stays)) return;
    const std::int64_t rows = sum_over(weights_, [&](const auto& weight) { return stretch_of(weight.info()).to; });
    const Matrix joined = matrix(part->type, experts * rows, part->cols);
    std::optional<Matrix> rest = joined;
    for (const PackedWeight& weight : weights_) {
      const Stretch stretch = stretch_of(weight.info());
      copy(*take(part, experts * stretch.from), *take(rest, stretch.to), stretch, rows);
    }
    part = joined;
  }

  /// `to` has the first expert's rows, and the next expert's lie `expert_rows` further on.
  void copy(const Matrix& from, const Matrix& to, const Stretch& stretch, std::int64_t expert_rows) const {
    if (stretch.to == 0) return;
    const std::int64_t cols = from.cols;
    const auto repeat = [&](std::int64_t first, std::int64_t count, std::int64_t times) {
      const Extents shape{experts_of(weights_[0]), count, times, cols};
      permute({advanced(from.data, first * cols, from.type),
               from.type,
               from.device,
               shape,
               {stretch.from * cols, cols, 0, 1}},
              {0, 1, 2, 3},
              {advanced(to.data, first * stretch.repeats * cols, to.type),
               to.type,
               to.device,
               shape,
               {expert_rows * cols, stretch.repeats * cols, cols, 1}},
              {.stream = stream_, .target = target_.name()});
    };
    // The last block may be short.
    const std::int64_t whole = stretch.to / stretch.repeats;
    repeat(0, whole, stretch.repeats);
    repeat(whole, 1, stretch.to % stretch.repeats);
  }

  /// They were unpacked for each row. nvfp4 goes back to one for each expert where that says the same.
  ConstVector global_scales(std::int64_t experts) const {
    const Matrix& by_row = *parts_.global_scale;
    const ConstVector all{by_row.data, by_row.type, by_row.device, by_row.rows};
    if (like_.two_level || by_row.rows == 0) return all;
    std::vector<std::uint32_t> bits(by_row.rows);
    target_.download(bits.data(), by_row.data, std::span(bits).size_bytes(), stream_);
    const std::int64_t n = by_row.rows / experts;
    for (std::int64_t row = 0; row < by_row.rows; ++row) {
      if (bits[row] != bits[row / n * n]) return all;
    }
    return {by_row.data, by_row.type, by_row.device, experts, n};
  }

  const Weights& weights_;
  const WeightInfo& like_;
  Target& target_;
  Stream stream_;
  const Allocator& allocator_;
  std::vector<std::shared_ptr<void>> scratch_;
  PlainParts parts_;
};

}  // namespace
}  // namespace detail

PackedWeight stack(const std::vector<PackedWeight>& weights, const StackOptions& options) {
  using detail::in_info;
  detail::check_alike(weights, options.stream);
  detail::check_same(weights, "N", in_info(&WeightInfo::n), "Experts need one shape");
  detail::check_same(weights, "group_rows", in_info(&WeightInfo::group_rows));
  detail::check_same(weights, "gated", in_info(&WeightInfo::gated));
  detail::Joiner joiner(weights, options.stream, options.allocator);
  const WeightInfo& like = weights[0].info();
  return joiner.pack(detail::sum_over(weights, detail::experts_of), like.group_rows, like.gated,
                     detail::stacked_group_index(weights));
}

PackedWeight concat(const std::vector<PackedWeight>& weights, const ConcatOptions& options) {
  detail::check_alike(weights, options.stream);
  const auto experts = [](const PackedWeight& weight) {
    return weight.info().experts ? fmt::to_string(*weight.info().experts) : "none";
  };
  detail::check_same(weights, "experts:", experts, "Join weights with as many experts each");
  if (options.gated && weights.size() == 2) {
    detail::check_same(weights, "N", detail::in_info(&WeightInfo::n),
                       "A gate and what it gates need as many rows each");
  }
  const std::vector<std::int32_t> group_index = detail::common_group_index(weights);
  const std::int64_t group_rows = detail::common_group_rows(weights);
  detail::Joiner joiner(weights, options.stream, options.allocator);
  joiner.join_rows(group_rows);
  return joiner.pack(weights[0].info().experts, group_rows, options.gated, group_index);
}

}  // namespace kachel
