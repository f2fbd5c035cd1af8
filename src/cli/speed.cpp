#include "cli/speed.hpp"

#include <algorithm>
#include <vector>

#include "cli/memory.hpp"

namespace kachel::detail::cli {
namespace {

constexpr std::size_t kFewestCopies = 8;
constexpr std::size_t kMostCopies = 64;
constexpr std::size_t kBytesInAll = std::size_t{256} << 20;
constexpr std::size_t kBytesForTheGraph = std::size_t{128} << 20;

/// Fewer than wanted if the memory runs out.
std::vector<Weight> copies_of_weight(const Operands& operands) {
  const std::size_t bytes = std::max<std::size_t>(operands.weight_bytes(), 1);
  const std::size_t wanted = std::clamp(ceil_div(kBytesInAll, bytes), kFewestCopies, kMostCopies);
  std::vector<Weight> copies = {operands.weight()};
  try {
    const std::shared_ptr<void> held_back = allocate(operands.target(), kBytesForTheGraph);
    while (copies.size() < wanted) copies.push_back(operands.another_weight());
    return copies;
  } catch (const OutOfMemory&) {
    return copies;
  }
}

}  // namespace

Stopwatch::Stopwatch(const Operands& operands) : operands_(&operands), copies_(copies_of_weight(operands)) {}

double Stopwatch::seconds(Replays replays) const {
  const auto enqueue = [this](Stream stream) {
    for (const Weight& copy : copies_) operands_->multiply(copy, stream);
  };
  // The graph's stream does not wait for what has filled the arrays.
  operands_->target().synchronize();
  return operands_->target().time_graph(enqueue, replays) / weight_copies();
}

}  // namespace kachel::detail::cli
