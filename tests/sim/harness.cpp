#include "sim/harness.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <random>

#include "support/target.hpp"

namespace kachel::detail::test {
namespace {

constexpr u32 kIgnoredByTf32 = 0x1fff;

struct Arguments {
  TensorMap input_map = {};
  TensorMap output_map = {};
  const void* in = nullptr;
  void* out = nullptr;
  int kernel = 0;
  int threads = 0;
  std::array<int, 4> option = {};
};

constexpr const char* kPrelude = R"(
#include "kachel/arch/arch.hpp"

using namespace kachel;
using namespace kachel::detail;
using namespace kachel::detail::arch;

struct Arguments {
  TensorMap input_map;
  TensorMap output_map;
  const char* in;
  char* out;
  int kernel;
  int threads;
  int option[4];
};

template <Type T>
struct Accumulator {
  using Sum = float;
};

template <>
struct Accumulator<Type::int8> {
  using Sum = u32;
};

KACHEL_DEVICE int lane() { return thread_index() % 32; }
KACHEL_DEVICE int warp() { return thread_index() / 32; }
KACHEL_DEVICE int grid_thread(const Arguments& a) { return block_index() * a.threads + thread_index(); }
KACHEL_DEVICE void sync_block(const Arguments& a) { sync_threads(0, a.threads); }

KACHEL_DEVICE u32 input(const Arguments& a, int word) { return load<4>(a.in + 4 * word, true).words[0]; }
KACHEL_DEVICE void output(const Arguments& a, int word, u32 value) { store<4>(a.out + 4 * word, {{value}}, true); }
KACHEL_DEVICE u32 shared(int word) { return load<4>(shared_memory() + 4 * word).words[0]; }
KACHEL_DEVICE void share(int word, u32 value) { store<4>(shared_memory() + 4 * word, {{value}}); }

KACHEL_DEVICE void input_to_shared(const Arguments& a, int words) {
  for (int i = thread_index(); i < words; i += a.threads) share(i, input(a, i));
}

KACHEL_DEVICE void shared_to_output(const Arguments& a, int words) {
  for (int i = thread_index(); i < words; i += a.threads) output(a, block_index() * words + i, shared(i));
}
)";

TensorMap map_of(Target& target, std::optional<TensorMapSpec> spec, const void* data) {
  if (!spec) return {};
  spec->data = data;
  return target.make_tensor_map(*spec);
}

}  // namespace

KernelSource Kernels::source() const {
  std::string calls;
  for (std::size_t i = 0; i < names.size(); ++i) calls += fmt::format("    if (a.kernel == {}) {}(a);\n", i, names[i]);
  return {"test_kernels", fmt::format(R"({}{}
struct TestKernels {{
  using Arguments = ::Arguments;
  static constexpr int kThreads = {};
  static constexpr int kBlocksPerSm = 1;
  static KACHEL_DEVICE void run(const Arguments& a) {{
{}  }}
}};
KACHEL_EXPORT_KERNEL(test_kernels, TestKernels)
)",
                                      kPrelude, text, most_threads, calls)};
}

std::string Kernels::line_with(const std::string& part) const {
  const std::string all = source().text;
  const std::size_t at = all.find(part);
  if (at == std::string::npos) throw std::invalid_argument("no line of the test kernels has " + part);
  return fmt::format("kernel.cpp:{}", 1 + std::ranges::count(std::string_view(all).substr(0, at), '\n'));
}

Words execute(Target& target, const Kernels& kernels, const Call& call) {
  const auto name = std::ranges::find(kernels.names, call.name);
  if (name == kernels.names.end()) throw std::invalid_argument("no test kernel is called " + call.name);
  const DeviceArray<u32> input(target, call.input.empty() ? Words(1) : call.input);
  const DeviceArray<u32> output(target, call.output_words);
  std::array regions = {input.input(), output.output()};
  regions[0].readable_early = call.input_readable_early;
  const Arguments arguments{.input_map = map_of(target, call.input_map, input.data()),
                            .output_map = map_of(target, call.output_map, output.data()),
                            .in = input.data(),
                            .out = output.data(),
                            .kernel = static_cast<int>(name - kernels.names.begin()),
                            .threads = call.threads,
                            .option = call.options};
  target.kernel(kernels.source())
      .launch({.blocks = call.blocks,
               .threads = call.threads,
               .cluster = call.cluster,
               .shared_bytes = call.shared_bytes,
               .overlap = call.overlap,
               .arguments = &arguments,
               .regions = regions});
  return output.download();
}

void on_targets(Arch arch, const std::function<void(Target&)>& body) {
  bool ran = false;
  for (Target* target : test_targets()) {
    if (arch == Arch::sm80 ? is_amd(target->hardware().arch) : target->hardware().arch != arch) continue;
    for_each_completion(*target, [&] { body(*target); });
    ran = true;
  }
  if (!ran) GTEST_SKIP() << "no test target has the instructions of " << traits_of(arch).name;
}

void expect_output(Arch arch, const Kernels& kernels, const Call& call, const Words& expected) {
  Call sized = call;
  sized.output_words = expected.size();
  on_targets(arch, [&](Target& target) {
    const Words output = execute(target, kernels, sized);
    const auto [got, wanted] = std::ranges::mismatch(output, expected);
    if (got == output.end()) return;
    ADD_FAILURE() << fmt::format("{}: word {} is {:#x}, not {:#x}", call.name, got - output.begin(), *got, *wanted);
  });
}

Target& simulator(Arch arch, Completion completion) {
  set_sim_completion(completion);
  return find_target(fmt::format("sim:{}", traits_of(arch).name));
}

std::optional<sim::Finding> finding_of(const Kernels& kernels, const Call& call, Completion completion) {
  const Checking checking(true);
  try {
    execute(simulator(Arch::sm90, completion), kernels, call);
  } catch (const sim::Finding& finding) {
    return finding;
  }
  return std::nullopt;
}

Words random_words(std::size_t count, u32 seed) {
  std::mt19937 random(seed);
  Words words(count);
  std::ranges::generate(words, [&] { return static_cast<u32>(random()); });
  return words;
}

Words pack_codes(Type type, const std::vector<u32>& codes) {
  const std::size_t per_word = 4 / bytes_of(type);
  Words words(codes.size() / per_word);
  for (std::size_t i = 0; i < codes.size(); ++i) words[i / per_word] |= codes[i] << (32 / per_word * (i % per_word));
  return words;
}

Words pack_halves(const std::vector<u32>& halves) { return pack_codes(Type::fp16, halves); }

std::size_t bytes_of(Type type) { return static_cast<std::size_t>(bits_of(type)) / 8; }

float Factor::value(std::size_t row, std::size_t k) const {
  const u32 code = codes[(row * depth) + k];
  return decode(type, type == Type::fp32 ? code & ~kIgnoredByTf32 : code);
}

Words Factor::a_fragment(std::size_t row, std::size_t k, std::size_t lane) const {
  const Words upper = b_fragment(row, k, lane);
  const Words lower = b_fragment(row + 8, k, lane);
  return {upper[0], lower[0], upper[1], lower[1]};
}

Words Factor::b_fragment(std::size_t row, std::size_t k, std::size_t lane) const {
  const std::size_t per_word = 4 / bytes_of(type);
  std::vector<u32> own;
  for (const std::size_t half : {k, k + (step() / 2)}) {
    const std::size_t first = ((row + (lane / 4)) * depth) + half + (per_word * (lane % 4));
    for (std::size_t i = 0; i < per_word; ++i) own.push_back(codes[first + i]);
  }
  return pack_codes(type, own);
}

Factor random_factor(Type type, std::size_t rows, std::size_t depth, u32 seed) {
  std::vector<u32> codes = random_words(rows * depth, seed);
  for (u32& code : codes) {
    const u32 noise = type == Type::fp32 ? (code >> 8) & kIgnoredByTf32 : 0;
    code = type == Type::int8 ? code % 256 : encode(type, static_cast<float>(code % 9) - 4) | noise;
  }
  return {type, depth, codes};
}

SparseFactor pruned(const Factor& factor) {
  constexpr std::array<u32, 6> kAscendingPairs = {0x4, 0x8, 0x9, 0xc, 0xd, 0xe};
  SparseFactor sparse{factor, {factor.type, factor.depth / 2, {}}, random_words(factor.codes.size() / 4, 3)};
  std::ranges::fill(sparse.dense.codes, 0);
  for (std::size_t quad = 0; quad < sparse.places.size(); ++quad) {
    u32& nibble = sparse.places[quad];
    nibble = kAscendingPairs[nibble % kAscendingPairs.size()];
    for (const std::size_t index : {(4 * quad) + (nibble % 4), (4 * quad) + (nibble / 4)}) {
      sparse.dense.codes[index] = factor.codes[index];
      sparse.kept.codes.push_back(factor.codes[index]);
    }
  }
  return sparse;
}

u32 SparseFactor::metadata(std::size_t row, std::size_t k, std::size_t lane, int selector) const {
  const auto sixteen = [&](std::size_t own_row, std::size_t first) {
    u32 bits = 0;
    for (std::size_t i = 0; i < 4; ++i) bits |= places[(((own_row * dense.depth) + first) / 4) + i] << (4 * i);
    return bits;
  };
  const std::size_t upper = row + (lane / 4);
  const std::size_t parity = lane % 2;
  const std::size_t pair = lane % 4 / 2;
  if (!is_half(dense.type)) {
    return sixteen(upper + (8 * parity), k + (32 * pair)) | sixteen(upper + (8 * parity), k + (32 * pair) + 16) << 16;
  }
  if (pair != static_cast<std::size_t>(selector)) return 0;
  return sixteen(upper, k + (16 * parity)) | sixteen(upper + 8, k + (16 * parity)) << 16;
}

Words product_fragments(const Factor& a, const Factor& b) {
  Words sums;
  for (std::size_t thread = 0; thread < 2 * a.rows(); ++thread) {
    for (std::size_t i = 0; i < b.rows() / 2; ++i) {
      const std::size_t row = (16 * (thread / 32)) + (thread % 32 / 4) + (8 * (i / 2 % 2));
      const std::size_t col = (8 * (i / 4)) + (2 * (thread % 4)) + (i % 2);
      float sum = 0;
      for (std::size_t k = 0; k < a.depth; ++k) sum += a.value(row, k) * b.value(col, k);
      sums.push_back(a.type == Type::int8 ? static_cast<u32>(static_cast<int>(sum)) : std::bit_cast<u32>(sum));
    }
  }
  return sums;
}

std::size_t swizzled_offset(std::size_t row, std::size_t byte, std::size_t row_bytes, int swizzle_bytes) {
  std::size_t pattern = 0;
  if (swizzle_bytes == 128) pattern = row % 8;
  if (swizzle_bytes == 64) pattern = row / 2 % 4;
  if (swizzle_bytes == 32) pattern = row / 4 % 2;
  return (row * row_bytes) + (16 * ((byte / 16) ^ pattern)) + (byte % 16);
}

void append(Words& words, const Words& more) { words.insert(words.end(), more.begin(), more.end()); }

}  // namespace kachel::detail::test
