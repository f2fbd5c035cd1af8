#include "ops/elementwise/map.hpp"

#include <bit>
#include <map>
#include <variant>

#include "ops/elementwise/bricks.hpp"
#include "ops/elementwise/tiles.hpp"

namespace kachel::detail::op {
namespace {

using Arrangement = std::variant<TileMap, BrickMap>;

Walks walks_of(const MapCall& call) {
  const Array& out = *call.out;
  std::array<Extents, 1 + kMostMapInputs> strides{out.strides};
  for (std::size_t i = 0; i < call.inputs.size(); ++i) {
    strides[1 + i] = broadcast_strides(*call.inputs[i], call.inputs[i]->rank(), out.rank());
  }
  return merge_dimensions(out.shape, std::span(strides).first(1 + call.inputs.size()));
}

Arrangement arrange(const MapCall& call, bool may_take_bricks) {
  const Walks walks = walks_of(call);
  const TileMap tiles(walks, *call.out, call.inputs, call.function.empty());
  if (may_take_bricks && !tiles.is_fast()) {
    if (auto bricks = BrickMap::arrange(walks, *call.out, call.inputs, call.function.empty())) return *bricks;
  }
  return tiles;
}

/// A brick's loads reach past its own elements, so they must stay clear of what other blocks write.
bool shares_memory(const Array& out, const Array& input) {
  if (out.is_fresh()) return false;
  const Region written = region_of(out);
  const Region read = region_of(input);
  const auto distance = std::bit_cast<std::uintptr_t>(written.begin) - std::bit_cast<std::uintptr_t>(read.begin);
  return distance < read.bytes || 0 - distance < written.bytes;
}

/// Arranging takes longer than a launch, and a model repeats a few calls, so each thread remembers its latest.
class Arrangements {
 public:
  /// The result lasts until the next call.
  Arrangement& find(const MapCall& call, bool may_take_bricks) {
    key_.clear();
    key_.push_back((call.function.empty() ? 1 : 0) + (may_take_bricks ? 2 : 0));
    add_to_key(*call.out);
    for (const Array* input : call.inputs) add_to_key(*input);
    if (const auto found = known_.find(key_); found != known_.end()) return found->second;
    if (known_.size() == kMostRemembered) known_.clear();
    return known_.emplace(key_, arrange(call, may_take_bricks)).first->second;
  }

 private:
  static constexpr std::size_t kMostRemembered = 128;

  void add_to_key(const Array& array) {
    const auto phase = static_cast<std::int64_t>(std::bit_cast<std::uintptr_t>(array.data) % kSectorBytes);
    key_.push_back(static_cast<std::int64_t>(array.type) << 16 | phase << 8 | std::ssize(array.shape));
    for (std::size_t dim = 0; dim < array.rank(); ++dim) {
      key_.push_back(array.shape[dim]);
      key_.push_back(array.strides[dim]);
    }
  }

  std::map<std::vector<std::int64_t>, Arrangement> known_;
  std::vector<std::int64_t> key_;
};

void launch_map(Launcher& launcher, const MapCall& call) {
  // A signal's handler may make another call while this one compiles, so the call has the cache to itself.
  thread_local std::unique_ptr<Arrangements> idle;
  std::unique_ptr<Arrangements> arrangements = idle ? std::move(idle) : std::make_unique<Arrangements>();
  // A config names the map kernel's fields.
  const bool may_take_bricks =
      launcher.constraints().empty() &&
      std::ranges::none_of(call.inputs, [&](const Array* input) { return shares_memory(*call.out, *input); });
  std::visit([&](auto& each) { each.launch(launcher, call); }, arrangements->find(call, may_take_bricks));
  idle = std::move(arrangements);
}

}  // namespace

void launch_copy(Launcher& launcher, const Array& x, const Array& out) {
  const std::array inputs{&x};
  launch_map(launcher, {&out, inputs});
}

void launch_expression(Launcher& launcher, std::string_view expression, std::span<const Array> operands,
                       const Array& out) {
  std::array<const Array*, kMostMapInputs> inputs{};
  MapCall call{&out};
  std::string function;
  std::size_t numbers = 0;
  for (const Array& operand : operands) {
    function += operand.name.base;
    function += operand.number ? kAfterNumber : kAfterArray;
    if (operand.number) {
      call.numbers.at[numbers++] = *operand.number;
    } else {
      inputs.at(call.inputs.size()) = &operand;
      call.inputs = std::span(inputs).first(call.inputs.size() + 1);
    }
  }
  function += kBeforeExpression;
  call.function = function += expression;
  launch_map(launcher, call);
}

}  // namespace kachel::detail::op
