#include "op/workbench.hpp"

#include <fmt/format.h>

#include <cstring>

#include "base/parallel.hpp"
#include "op/overlap.hpp"

namespace kachel::detail::op {
namespace {

constexpr std::size_t kMargin = 256;
constexpr auto kBlank = static_cast<char>(0xff);

double uniform_at(std::uint64_t seed, std::int64_t index) {
  return static_cast<double>(random_bits(seed, index) >> 11) * 0x1p-53;
}

double usual_value(Type type, double uniform, bool small_integers) {
  const double lowest = type == Type::uint8 ? 0 : small_integers ? -3 : -128;
  if (small_integers) return lowest + std::floor(7 * uniform);
  return is_integer(type) ? lowest + std::floor(256 * uniform) : 2 * uniform - 1;
}

/// Calls body(index, its place in row-major order) for each element, on all cores if no two of them can coincide.
template <class Body>
void for_each_index(const Tensor& tensor, const Body& body) {
  const std::int64_t count = count_elements(tensor.shape);
  const std::int64_t piece = may_repeat_elements(tensor) ? std::max<std::int64_t>(count, 1) : 1 << 18;
  in_parallel(ceil_div(count, piece), [&](std::size_t number) {
    const std::int64_t first = static_cast<std::int64_t>(number) * piece;
    Extents index = index_at(tensor.shape, first);
    for (std::int64_t flat = first; flat < std::min(first + piece, count); ++flat) {
      body(index, flat);
      for (std::size_t dim = index.size(); dim-- > 0;) {
        if (++index[dim] < tensor.shape[dim]) break;
        index[dim] = 0;
      }
    }
  });
}

}  // namespace

void fill_input(const CallRef& call, const Array& input, const Tensor& to, std::uint64_t seed, bool small_integers) {
  for_each_index(to, [&](const Extents& index, std::int64_t flat) {
    const double uniform = uniform_at(seed, flat);
    const std::optional<double> own = call.entry().sample_value(call.arguments(), input, flat, uniform);
    set_element(to, index, own ? *own : usual_value(to.type, uniform, small_integers));
  });
}

PackedWeight random_weight(const WeightInfo& info, Target& target, std::uint64_t seed, bool small_integers) {
  const std::int64_t rows = info.experts.value_or(1) * info.n;
  std::vector<u16> values(rows * info.k);
  const Tensor on_host(values.data(), Type::bf16, Device::cpu(), {rows, info.k});
  for_each_index(on_host, [&](const Extents& index, std::int64_t flat) {
    // Of each four neighbours, a sparse weight keeps two, whose places change from row to row.
    const bool is_pruned = info.sparse && (index[0] + index[1]) % 4 < 2;
    const double value = usual_value(Type::bf16, uniform_at(seed, flat), small_integers);
    // Unless they are to be integers, they are so small that no sum overflows fp16.
    set_element(on_host, index, is_pruned ? 0 : small_integers ? value : value / 8);
  });
  const std::size_t bytes = std::span(values).size_bytes();
  const std::shared_ptr<void> memory = target.allocate(bytes + 1);
  if (bytes > 0) target.upload(memory.get(), values.data(), bytes, nullptr);
  PackOptions options = pack_options_for(info);
  options.target = target.name();
  return pack({memory.get(), Type::bf16, target.device(), rows, info.k}, info.format, options);
}

Workbench::Workbench(Target& target, const CallRef& description, const WorkbenchOptions& options)
    : target_(&target), call_(description), options_(options) {
  call_.for_each_array([&](const Parameter&, Array& array) { array.device = target.device(); });
  call_.for_each_weight([&](const Parameter&, WeightArgument& weight) { weight = {.info = weight.info}; });
  check_arguments(call_);
  call_.for_each_weight([&](const Parameter&, WeightArgument& weight) {
    const std::uint64_t seed = random_bits(options.seed, -1 - std::ssize(weights_));
    const PackedWeight& packed =
        weights_.emplace_back(options.make_weight ? options.make_weight(weight.info, target, seed)
                                                  : random_weight(weight.info, target, seed, options.small_integers));
    weight = {packed.info(), &packed, &target};
  });
  call_.for_each_array([&](const Parameter& parameter, Array& array) {
    allocate(array, parameter.is_written(), options.place ? options.place(parameter, array) : 0);
  });
  for (const Buffer& buffer : buffers_) upload(buffer);
  check_addresses(call_);
}

void Workbench::allocate(Array& array, bool is_result, std::int64_t offset) {
  array.data = imagined_address(0);
  const Region region = region_of(array);
  const std::size_t below =
      region.bytes == 0 ? 0 : static_cast<const char*>(array.data) - static_cast<const char*>(region.begin);
  const std::size_t first_byte = round_up(below, kMargin) + kMargin + offset * bytes_of(array.type);
  const std::size_t bytes = first_byte + region.bytes - below + kMargin;
  const std::uint64_t seed = random_bits(options_.seed, std::ssize(buffers_));
  buffers_.push_back({&array, is_result, seed, first_byte, bytes, target_->allocate(bytes)});
  array.data = static_cast<char*>(buffers_.back().memory.get()) + first_byte;
}

std::vector<char> Workbench::first_contents(const Buffer& buffer) const {
  const bool has_no_nan = buffer.is_result && buffer.array->type == Type::int32;
  std::vector<char> contents(buffer.bytes, has_no_nan ? char{kUnwrittenInt32Byte} : kBlank);
  Tensor on_host = *buffer.array;
  on_host.data = &contents[buffer.first_byte];
  if (!buffer.array->is_fresh()) fill_input(call_, *buffer.array, on_host, buffer.seed, options_.small_integers);
  return contents;
}

void Workbench::upload(const Buffer& buffer) const {
  target_->upload(buffer.memory.get(), first_contents(buffer).data(), buffer.bytes, nullptr);
}

void Workbench::run(std::string_view config, Stream stream) {
  const auto allocate = [this](std::size_t bytes) {
    if (bytes > scratch_bytes_) {
      scratch_.push_back(target_->allocate(bytes));
      target_->fill(scratch_.back().get(), 0xff, bytes, nullptr);
      target_->synchronize();
      scratch_bytes_ = bytes;
    }
    return scratch_.back().get();
  };
  // An earlier part of one run may still be using the scratch that a later part outgrew, so only now can it go.
  if (scratch_.size() > 1) scratch_.erase(scratch_.begin(), scratch_.end() - 1);
  launch_checked(call_, *target_, {.stream = stream, .config = config, .allocate = allocate});
}

void Workbench::reset_results() {
  target_->synchronize();
  for (const Buffer& buffer : buffers_) {
    if (buffer.is_result) upload(buffer);
  }
}

std::int64_t Workbench::count_stray_writes(const Buffer& buffer) const {
  std::vector<char> expected = first_contents(buffer);
  std::vector<char> found(buffer.bytes);
  target_->download(found.data(), buffer.memory.get(), buffer.bytes, nullptr);
  for (std::vector<char>* contents : {&expected, &found}) {
    Tensor elements = *buffer.array;
    elements.data = &(*contents)[buffer.first_byte];
    if (!buffer.is_result) continue;
    for_each_index(elements, [&](const Extents& index, std::int64_t) { set_element(elements, index, 0); });
  }
  if (found == expected) return 0;
  const std::size_t size = bytes_of(buffer.array->type);
  std::int64_t count = 0;
  for (std::size_t at = 0; at < buffer.bytes; at += size) count += std::memcmp(&found[at], &expected[at], size) != 0;
  return count;
}

std::optional<std::string> Workbench::find_stray_write() const {
  target_->synchronize();
  for (const Buffer& buffer : buffers_) {
    if (count_stray_writes(buffer) > 0) return buffer.array->name.text();
  }
  return std::nullopt;
}

Verdict Workbench::verify(const Verifier& verifier) const {
  Verdict verdict = verifier.verify(call_);
  for (const Buffer& buffer : buffers_) {
    const std::int64_t count = buffer.is_result ? count_stray_writes(buffer) : 0;
    verdict.stray_writes += count;
    if (count == 0 || !verdict.passed()) continue;
    verdict.failure = fmt::format("memory around or between the elements of {} changed", buffer.array->name.text());
  }
  return verdict;
}

Stopwatch::Stopwatch(Workbench& first) : first_(&first) {
  constexpr double kBytesInAll = 0x1p28;
  constexpr double kMostCopies = 64;
  constexpr std::size_t kBytesForTheGraph = std::size_t{128} << 20;
  const double wanted = std::min(kBytesInAll / std::max(bytes_moved(first.call()), 1.0), kMostCopies);
  const WorkbenchOptions options{.make_weight = first.options().make_weight};
  try {
    const std::shared_ptr<void> held_back = first.target().allocate(kBytesForTheGraph);
    while (copies() < wanted) others_.emplace_back(first.target(), first.call(), options);
  } catch (const Error&) {
    first.target().synchronize();  // This throws if the cause is a kernel's fault, and not a lack of memory.
  }
}

void Stopwatch::run_all(std::string_view config, Stream stream) {
  first_->run(config, stream);
  for (Workbench& other : others_) other.run(config, stream);
}

double Stopwatch::seconds(std::string_view config, Replays replays) {
  // Scratch cannot be allocated during a capture, and the graph's stream does not wait for what has filled the arrays.
  run_all(config, nullptr);
  first_->target().synchronize();
  // With fewer calls, the graph's own launch would weigh on each.
  constexpr int kFewestCalls = 8;
  const int rounds = ceil_div(kFewestCalls, copies());
  const auto enqueue = [&](Stream stream) {
    for (int round = 0; round < rounds; ++round) run_all(config, stream);
  };
  return first_->target().time_graph(enqueue, replays) / (rounds * copies());
}

}  // namespace kachel::detail::op
