// Checks and times every Config that the planner weighs, and prints each time beside the cost model's estimate as CSV.
// It shows how far the planner's choice is from the best, and gives the data for fit.py.
//
//   kachel_sweep KIND M[,M...] NxK[,NxK...] [CONFIG ...]
//
// KIND is as in kind.hpp. With CONFIG arguments it times the candidates that remain under each of those constraints
// instead.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <ranges>
#include <set>
#include <sstream>

#include "base/parallel.hpp"
#include "kind.hpp"
#include "ops/gemm/cost.hpp"
#include "ops/gemm/linear.hpp"
#include "ops/gemm/reference.hpp"

namespace kachel::detail {
namespace {

/// Large arrays repeat a pool of random values, which is far quicker to make.
constexpr std::int64_t kPoolSize = 4'000'036;

std::vector<std::int64_t> numbers_in(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c == ',' || c == 'x'; }, ' ');
  std::istringstream stream(text);
  std::vector<std::int64_t> numbers;
  for (std::int64_t number = 0; stream >> number;) numbers.push_back(number);
  return numbers;
}

/// Rounded normal values. With `pruned`, the last two of each four are zero.
class RandomArray {
 public:
  RandomArray(Target& target, Type type, std::int64_t size, unsigned seed, bool pruned = false)
      : type_(type), memory_(target.allocate(bytes_of(type) * size)), pool_(kPoolSize) {
    const int width = bytes_of(type);
    std::mt19937 random(seed);
    std::normal_distribution<float> normal(0, type == Type::int8 ? 32 : 1);
    std::vector<char> bytes(width * kPoolSize);
    for (std::int64_t i = 0; i < kPoolSize; ++i) {
      pool_[i] = encode(type, pruned && i % 4 >= 2 ? 0 : normal(random));
      std::memcpy(&bytes[width * i], &pool_[i], width);
    }
    for (std::int64_t first = 0; first < size; first += kPoolSize) {
      target.upload(static_cast<char*>(data()) + width * first, bytes.data(), width * std::min(kPoolSize, size - first),
                    nullptr);
    }
  }

  Type type() const { return type_; }
  void* data() const { return memory_.get(); }
  float at(std::int64_t index) const { return decode(type_, pool_[index % kPoolSize]); }

 private:
  Type type_;
  std::shared_ptr<void> memory_;
  std::vector<u32> pool_;
};

/// What all calls share.
struct Inputs {
  RandomArray x;
  RandomArray x_scales;
  RandomArray weights;
  RandomArray fp16_scales;
  std::shared_ptr<void> offsets;
  std::shared_ptr<void> workspace;
};

constexpr std::size_t kWorkspaceBytes = std::size_t{64} << 20;

/// The same codes with what quantising does not give: zero points, which are all 7, or random scales in fp16.
PackedWeight with_given_parts(Target& target, const PackedWeight& weight, const Kind& kind, const Inputs& inputs) {
  const WeightInfo& info = weight.info();
  const std::int64_t rows = kind.matrices() * info.n;
  const auto memory = target.allocate(rows * (info.k + 5 * info.scale_cols));
  char* const first = static_cast<char*>(memory.get());
  const Matrix scales{first, info.scale_type, target.device(), kind.matrices() * info.scale_rows, info.scale_cols};
  const Matrix zeros{first + 4 * rows * info.scale_cols, Type::uint8, target.device(), scales.rows, scales.cols};
  const Type code_type = info.format == Format::int8 ? Type::int8 : Type::uint8;
  const Matrix codes{first + 5 * rows * info.scale_cols, code_type, target.device(), rows, info.k};
  weight.unpack_parts({.codes = codes, .scales = scales});
  target.fill(zeros.data, 7, rows * info.scale_cols, nullptr);
  PackOptions options = kind.packing();
  options.scales = scales;
  if (kind.fp16_scales)
    options.scales = {inputs.fp16_scales.data(), Type::fp16, scales.device, scales.rows, scales.cols};
  if (kind.zeros) options.zeros = zeros;
  return pack(codes, info.format, options);
}

/// One layer, with enough copies of its weight that none is found in the L2.
class Layer {
 public:
  Layer(Target& target, const Kind& kind, const Inputs& inputs, std::int64_t n, std::int64_t k)
      : target_(target), kind_(kind), inputs_(inputs), n_(n), k_(k) {
    const ConstMatrix plain{inputs.weights.data(), Type::bf16, target.device(), kind.matrices() * n, k};
    for (std::size_t bytes = 0;
         copies_.size() < (kind.experts > 0 ? 2 : 8) || (bytes < (256U << 20) && copies_.size() < 64);) {
      const PackedWeight weight = pack(plain, kind.format, kind.packing());
      const bool as_it_is = !kind.zeros && !kind.fp16_scales;
      bytes += copies_.emplace_back(as_it_is ? weight : with_given_parts(target, weight, kind, inputs)).bytes();
    }
    const auto unpacked = target.allocate(4 * plain.rows * k);
    copies_[0].unpack({unpacked.get(), Type::fp32, target.device(), plain.rows, k});
    for (std::int64_t i = 0; i < 2 * kSamples; ++i) {
      const std::int64_t row = (i < kSamples ? 0 : plain.rows - n) + column(i % kSamples);
      target.download(rows_.emplace_back(k).data(), static_cast<float*>(unpacked.get()) + row * k, 4 * k, nullptr);
    }
  }

  /// The error in a sample of the columns, in the first and the last row.
  double error(const Matrix& out, const std::string& config) const {
    target_.fill(out.data, 0xff, 2 * out.rows * out.cols, nullptr);
    run(0, out, config, nullptr);
    std::vector<float> result;
    std::vector<double> expected;
    std::vector<u16> codes(out.cols);
    for (const std::int64_t row : {std::int64_t{0}, out.rows - 1}) {
      target_.download(codes.data(), static_cast<u16*>(out.data) + row * out.cols, 2 * out.cols, nullptr);
      for (std::int64_t i = 0; i < kSamples; ++i) {
        result.push_back(decode(Type::bf16, codes[column(i)]));
        expected.push_back(product(out.rows, row, (row == 0 ? 0 : kSamples) + i));
      }
    }
    return op::relative_error(result, expected);
  }

  double seconds(const Matrix& out, const std::string& config) const {
    // From here on a launch is bound by arithmetic, and far longer than the gaps between graphs.
    const std::size_t launches = out.rows >= 2048 ? 1 : out.rows >= 512 ? 2 : copies_.size();
    const auto enqueue = [&](Stream stream) {
      for (std::size_t i = 0; i < launches; ++i) run(i, out, config, stream);
    };
    return target_.time_graph(enqueue, {2, 7}) / static_cast<double>(launches);
  }

 private:
  static constexpr std::int64_t kSamples = 48;

  std::int64_t column(std::int64_t sample) const { return sample * (n_ - 1) / (kSamples - 1); }

  double product(std::int64_t m, std::int64_t row, std::int64_t sample) const {
    double& sum = products_[{m, sample}];
    if (sum != 0) return sum;
    for (std::int64_t i = 0; i < k_; ++i) {
      const double scale = is_half(kind_.x) ? 1 : inputs_.x_scales.at(row + (kind_.blocks ? i / 128 * m : 0));
      sum += scale * rows_[sample][i] * inputs_.x.at(row * k_ + i);
    }
    return sum;
  }

  void run(std::size_t copy, const Matrix& out, const std::string& config, Stream stream) const {
    const ConstMatrix x{inputs_.x.data(), kind_.x, out.device, out.rows, k_};
    LinearOptions options{.x_group_size = kind_.x_group_size(),
                          .config = config,
                          .stream = stream,
                          .workspace = inputs_.workspace.get(),
                          .workspace_bytes = kWorkspaceBytes};
    if (!is_half(kind_.x)) {
      options.x_scales = {inputs_.x_scales.data(),
                          Type::fp32,
                          out.device,
                          out.rows,
                          kind_.blocks ? ceil_div<std::int64_t>(k_, 128) : 1,
                          1,
                          out.rows};
    }
    if (kind_.experts == 0) return linear(x, copies_[copy], out, options);
    grouped_linear(x, copies_[copy], {inputs_.offsets.get(), Type::int32, out.device, kind_.experts}, out, options);
  }

  Target& target_;
  const Kind& kind_;
  const Inputs& inputs_;
  std::int64_t n_;
  std::int64_t k_;
  std::vector<PackedWeight> copies_;
  std::vector<std::vector<float>> rows_;
  mutable std::map<std::pair<std::int64_t, std::int64_t>, double> products_;
};

struct Request {
  Kind kind;
  std::vector<std::int64_t> batches;
  std::vector<std::int64_t> sides;  ///< N, K, N, K, ...
  std::vector<std::string> constraints;

  Problem problem(std::int64_t m, std::size_t side) const {
    return kind.problem(m, sides.at(side), sides.at(side + 1));
  }
};

/// Each row chooses its expert at random, but for the two that are checked: the first and the last.
void upload_offsets(Target& target, void* to, std::int64_t experts, std::int64_t mean) {
  std::mt19937 random(mean);
  std::vector<std::int32_t> ends(experts);
  if (experts == 0) return;
  ++ends.front();
  if (experts * mean > 1) ++ends.back();
  for (std::int64_t row = 2; row < experts * mean; ++row) ++ends[random() % experts];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  target.upload(to, ends.data(), 4 * experts, nullptr);
}

/// So many of the candidates that the cost model ranks first are timed for each problem.
constexpr std::size_t kMostTimed = 36;

/// Leaves out what is hopeless: tiles far from M, and a split of a grid that is already large.
std::vector<Config> worth_timing(const Request& request, const Problem& problem, const Hardware& hardware) {
  std::vector<Config> configs;
  std::set<std::string> seen;
  const std::string planned = to_string(config_for(problem, hardware, {}));
  for (const std::string& text : request.constraints) {
    for (const Config& config : ranked_candidates(as_planned(problem), hardware, Constraints(text))) {
      const Grid grid = grid_of(config, problem, hardware);
      const std::int64_t m = problem.m / problem.experts;
      const bool far = config.tile.m >= std::max<std::int64_t>(problem.traits.experts ? 3 * m : 2 * m, 17) ||
                       config.tile.m < std::min<std::int64_t>(m / 4 + 1, 128);
      const bool crowded =
          config.split_k > 1 && grid.tiles > (2 * config.unstable.blocks_per_sm + 1) * hardware.sm_count;
      const bool sparse = 3 * grid.tiles < hardware.sm_count && config.split_k < 4 && !config.persistent;
      const bool hopeless = (far || crowded || sparse) && to_string(config) != planned;
      if (configs.size() < kMostTimed && !hopeless && seen.insert(to_string(config)).second) configs.push_back(config);
    }
  }
  return configs;
}

void compile_all(const Request& request, Target& target) {
  std::set<std::string> texts;
  std::vector<KernelSource> sources;
  for (std::size_t side = 0; side < request.sides.size(); side += 2) {
    for (const std::int64_t m : request.batches) {
      for (const Config& config : worth_timing(request, request.problem(m, side), target.hardware())) {
        KernelSource source = gemm_source(config);
        if (texts.insert(source.text).second) sources.push_back(std::move(source));
      }
    }
  }
  in_parallel(sources.size(), [&](std::size_t i) { target.kernel(sources[i]); });
}

/// Returns how many results were wrong.
int sweep(const Request& request) {
  Target& target = find_target("cuda");
  const Hardware& hardware = target.hardware();
  compile_all(request, target);
  const Kind& kind = request.kind;
  const std::int64_t most_m = kind.matrices() * std::ranges::max(request.batches);
  const std::int64_t longest = std::ranges::max(request.sides);
  std::int64_t most_weights = 0;
  for (std::size_t side = 0; side < request.sides.size(); side += 2) {
    most_weights = std::max(most_weights, request.sides[side] * request.sides.at(side + 1));
  }
  const Inputs inputs{{target, kind.x, most_m * longest, 1},
                      {target, Type::fp32, most_m * ceil_div<std::int64_t>(longest, 128), 3},
                      {target, Type::bf16, kind.matrices() * most_weights, 2, kind.sparse},
                      {target, Type::fp16, kind.matrices() * most_weights / 16, 4},
                      target.allocate(4 * kind.matrices()),
                      target.allocate(kWorkspaceBytes)};
  const auto out_memory = target.allocate(2 * most_m * longest);
  int wrong = 0;
  fmt::print("kind,clusters,m,n,k,microseconds,estimate,error,planned,config\n");
  for (std::size_t side = 0; side < request.sides.size(); side += 2) {
    const Layer layer(target, kind, inputs, request.sides[side], request.sides[side + 1]);
    for (const std::int64_t m : request.batches) {
      const Problem problem = request.problem(m, side);
      const Matrix out{out_memory.get(), Type::bf16, target.device(), problem.m, problem.n};
      upload_offsets(target, inputs.offsets.get(), kind.experts, m);
      const std::string planned = to_string(config_for(problem, hardware, {}));
      std::vector<Config> configs = worth_timing(request, problem, hardware);
      std::ranges::shuffle(configs, std::mt19937(m));  // a hot card slows down, which should hit no kind in particular
      for (const Config& config : configs) {
        const std::string text = to_string(config);
        const double error = layer.error(out, text);
        wrong += error < op::error_bound({Type::bf16, Type::bf16}) ? 0 : 1;
        fmt::print("{},{},{},{},{},{:.2f},{:.2f},{:.1e},{:d},\"{}\"\n", kind.name,
                   fmt::join(hardware.resident_clusters | std::views::join, " "), m, problem.n, problem.k,
                   1e6 * layer.seconds(out, text), 1e6 * estimate_seconds(config, problem, hardware), error,
                   text == planned, text);
        std::fflush(stdout);
      }
    }
  }
  return wrong;
}

}  // namespace
}  // namespace kachel::detail

int main(int argc, char** argv) try {
  using namespace kachel;
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 3) throw BadCall("usage: kachel_sweep KIND M[,M...] NxK[,NxK...] [CONFIG ...]");
  detail::Request request{detail::Kind(words[0]),
                          detail::numbers_in(words[1]),
                          detail::numbers_in(words[2]),
                          {words.begin() + 3, words.end()}};
  if (request.batches.empty() || request.sides.empty() || request.sides.size() % 2 != 0) {
    throw BadCall("give at least one M, and layers such as 4096x4096");
  }
  if (request.constraints.empty()) request.constraints.emplace_back();
  return detail::sweep(request) == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  std::fputs("\n", stderr);
  return 2;
}
