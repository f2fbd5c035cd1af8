// wgmma in every width, type and shared-memory layout. On a GPU these tests confirm the simulator's model.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <bit>
#include <limits>

#include "kachel/core/hardware.hpp"
#include "sim/harness.hpp"
#include "sim/pipeline.hpp"

namespace kachel::detail::test {
namespace {

// The input has an image of shared memory, of option[0] words, and then for each thread and each of four steps along
// K: A's registers, A's descriptor, B's, and the metadata padded to four words. The descriptors count from the start of
// shared memory. The sums start from the bits of option[1], and the first step adds to them only if option[2] is set.
constexpr const char* kText = R"(
KACHEL_DEVICE u64 descriptor(const Arguments& a, int word) {
  return (static_cast<u64>(input(a, word + 1)) << 32 | input(a, word)) + shared_memory().value / 16;
}

template <WgmmaForm F, bool FromRegisters>
KACHEL_DEVICE void product(const Arguments& a) {
  input_to_shared(a, a.option[0]);
  fence_async_proxy();
  sync_block(a);
  constexpr int N = F.n;
  using Sum = typename Accumulator<F.a>::Sum;
  Sum c[N / 2];
  KACHEL_UNROLL
  for (int i = 0; i < N / 2; ++i) c[i] = bit_cast<Sum>(a.option[1]);
  KACHEL_NO_UNROLL
  for (int step = 0; step < 4; ++step) {
    const int first = a.option[0] + 12 * (4 * thread_index() + step);
    Packet<16> registers = load<16>(a.in + 4 * first, true);
    const u64 rows = descriptor(a, first + 4);
    const u64 columns = descriptor(a, first + 6);
    u32 metadata = input(a, first + 8);
    pin(metadata);
    const bool add = step != 0 || a.option[2] != 0;
    for (u32& word : registers.words) pin(word);
    KACHEL_UNROLL
    for (int i = 0; i < N / 2; ++i) pin(c[i]);
    warpgroup_fence();
    if constexpr (FromRegisters) {
      warpgroup_mma<F>(c, registers.words, columns, add, metadata);
    } else {
      warpgroup_mma<F>(c, rows, columns, add, metadata);
    }
    warpgroup_commit();
    warpgroup_wait<0>();
    KACHEL_UNROLL
    for (int i = 0; i < N / 2; ++i) pin(c[i]);
  }
  KACHEL_UNROLL
  for (int i = 0; i < N / 2; ++i) output(a, N / 2 * thread_index() + i, bit_cast<u32>(c[i]));
}
)";

constexpr std::array kWidths = {8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256};
constexpr std::size_t kRows = 128;
constexpr std::size_t kDepthBytes = 128;

struct Instruction {
  WgmmaForm form;
  bool from_registers = false;

  std::string name() const {
    return fmt::format("product<WgmmaForm{{{}, Type::{}, Type::{}, {}, {}, {}, {}}}, {}>", form.n, name_of(form.a),
                       name_of(form.b), form.a_mn_major, form.b_mn_major, form.sparse, form.selector, from_registers);
  }
};

using Instructions = std::vector<Instruction>;

/// The widths take turns at fp16 and bf16, which halves the time to compile.
Instructions of_halves(bool from_registers) {
  Instructions all;
  for (const int n : kWidths) {
    const Type type = (all.size() % 2 == 0) == from_registers ? Type::fp16 : Type::bf16;
    all.push_back({{n, type}, from_registers});
  }
  return all;
}

Instructions of_mn_major_halves() {
  return {{{8, Type::fp16, Type::fp16, true, false}},         {{32, Type::bf16, Type::bf16, true, true}},
          {{64, Type::fp16, Type::fp16, false, true}},        {{96, Type::fp16, Type::fp16, false, true}, true},
          {{128, Type::bf16, Type::bf16, false, true}, true}, {{256, Type::bf16, Type::bf16, true, true}}};
}

Instructions of_tf32() { return {{{8, Type::fp32}}, {{192, Type::fp32}}}; }
Instructions of_int8() { return {{{8, Type::int8}}, {{48, Type::int8}}, {{256, Type::int8}}}; }

Instructions of_fp8() {
  return {{{128, Type::fp8, Type::fp8}},
          {{16, Type::fp8, Type::bf8}},
          {{96, Type::bf8, Type::fp8}},
          {{32, Type::bf8, Type::bf8}}};
}

Instructions from_registers(Instructions instructions) {
  for (Instruction& instruction : instructions) instruction.from_registers = true;
  return instructions;
}

Instructions of_sparse_forms() {
  const auto sparse = [](int n, Type a, Type b, int selector = 0) {
    return Instruction{{.n = n, .a = a, .b = b, .sparse = true, .selector = selector}, is_half(a)};
  };
  return {sparse(8, Type::fp16, Type::fp16),  sparse(160, Type::fp16, Type::fp16, 1),
          sparse(64, Type::bf16, Type::bf16), sparse(16, Type::bf16, Type::bf16, 1),
          sparse(224, Type::fp8, Type::fp8),  sparse(8, Type::fp8, Type::bf8),
          sparse(48, Type::bf8, Type::fp8),   sparse(32, Type::bf8, Type::bf8)};
}

Kernels kernels_of(const Instructions& instructions) {
  Kernels all{kText, {}};
  for (const Instruction& instruction : instructions) all.names.push_back(instruction.name());
  return all;
}

/// A matrix in shared memory. Its lines, which run along the contiguous dimension, are cut into panels as wide as the
/// swizzle, or 16 bytes. Each group of eight lines takes twice the room it needs, so that the descriptor's offsets
/// cannot be guessed from the swizzle.
struct Operand {
  const Factor* factor = nullptr;
  std::size_t start = 0;
  int swizzle = 0;
  bool mn_major = false;

  std::size_t element_bytes() const { return bytes_of(factor->type); }
  std::size_t lines() const { return mn_major ? factor->depth : factor->rows(); }
  std::size_t line_bytes() const { return factor->codes.size() / lines() * element_bytes(); }
  std::size_t panel_width() const { return swizzle == 0 ? 16 : static_cast<std::size_t>(swizzle); }
  std::size_t group_bytes() const { return 16 * panel_width(); }
  std::size_t panel_bytes() const { return lines() / 8 * group_bytes(); }
  std::size_t end() const { return start + (round_up(line_bytes(), panel_width()) / panel_width() * panel_bytes()); }

  std::size_t address(std::size_t row, std::size_t k) const {
    const std::size_t line = mn_major ? k : row;
    const std::size_t byte = (mn_major ? row : k) * element_bytes();
    return start + (byte / panel_width() * panel_bytes()) + (line / 8 * group_bytes()) +
           swizzled_offset(line % 8, byte % panel_width(), panel_width(), swizzle);
  }

  void write(std::vector<u32>& image_bytes) const {
    for (std::size_t i = 0; i < factor->codes.size(); ++i) {
      const std::size_t first = address(i / factor->depth, i % factor->depth);
      for (std::size_t byte = 0; byte < element_bytes(); ++byte) {
        image_bytes[first + byte] = (factor->codes[i] >> (8 * byte)) & 0xffU;
      }
    }
  }

  /// An instruction starts in the first line of a group, which no swizzle moves.
  Words descriptor(std::size_t row, std::size_t k) const {
    u32 mode = 0;
    if (swizzle == 128) mode = 1;
    if (swizzle == 64) mode = 2;
    if (swizzle == 32) mode = 3;
    const bool groups_lead = mn_major && swizzle == 0;
    const std::size_t leading = groups_lead ? group_bytes() : panel_bytes();
    const std::size_t stride = groups_lead ? panel_bytes() : group_bytes();
    return {static_cast<u32>(address(row, k) / 16 | leading / 16 << 16), static_cast<u32>(stride / 16) | mode << 30};
  }
};

/// The sums start as NaN, or as a large integer, which the first step must ignore. For a sparse form, `a` is
/// the kept half of `sparse`.
Call call_of(const Instruction& instruction, const Factor& a, const Factor& b, int a_swizzle, int b_swizzle,
             const SparseFactor* sparse = nullptr) {
  const Operand a_place{&a, 0, a_swizzle, instruction.form.a_mn_major};
  const Operand b_place{&b, a_place.end(), b_swizzle, instruction.form.b_mn_major};
  std::vector<u32> image(b_place.end(), 0xff);
  if (!instruction.from_registers) a_place.write(image);
  b_place.write(image);

  Words input = pack_codes(Type::uint8, image);
  for (std::size_t thread = 0; thread < 2 * kRows; ++thread) {
    for (std::size_t k = 0; k < a.depth; k += a.step()) {
      append(input, instruction.from_registers ? a.a_fragment(thread / 32 * 16, k, thread % 32) : Words(4));
      append(input, a_place.descriptor(thread / 128 * 64, k));
      const std::size_t dense_k = k * b.depth / a.depth;
      append(input, b_place.descriptor(0, dense_k));
      const int selector = instruction.form.selector;
      append(input,
             Words(4, sparse != nullptr ? sparse->metadata(thread / 32 * 16, dense_k, thread % 32, selector) : 0));
    }
  }
  const int bytes = static_cast<int>(b_place.end());
  return {.name = instruction.name(),
          .threads = 256,
          .shared_bytes = bytes,
          .options = {bytes / 4, 0x7fc00000},
          .input = input};
}

Call adding_to(int start_bits, Call call) {
  call.options[1] = start_bits;
  call.options[2] = 1;
  return call;
}

std::size_t depth_of(const WgmmaForm& form) { return (form.sparse ? 2 : 1) * kDepthBytes / bytes_of(form.a); }
Factor random_a(const WgmmaForm& form) { return random_factor(form.a, kRows, depth_of(form), 1); }

Factor random_b(const WgmmaForm& form) {
  return random_factor(form.b, static_cast<std::size_t>(form.n), depth_of(form), 2);
}

Factor ones_like(Factor factor) {
  factor.codes.assign(factor.codes.size(), encode(factor.type, 1));
  return factor;
}

void expect_products(const Instructions& instructions) {
  for (const Instruction& instruction : instructions) {
    const Factor a = random_a(instruction.form);
    const Factor b = random_b(instruction.form);
    const Words sums = product_fragments(a, b);
    for (const int swizzle : {0, 32, 64, 128}) {
      SCOPED_TRACE(fmt::format("swizzle {}", swizzle));
      expect_output(Arch::sm90, kernels_of(instructions), call_of(instruction, a, b, swizzle, swizzle), sums);
    }
  }
}

/// Adds 128 products of 1 to `start`, in four steps.
void expect_fp8_sums(float start, float expected) {
  for (const Instruction& instruction : of_fp8()) {
    const Factor a = ones_like(random_a(instruction.form));
    const Factor b = ones_like(random_b(instruction.form));
    expect_output(Arch::sm90, kernels_of(of_fp8()),
                  adding_to(std::bit_cast<int>(start), call_of(instruction, a, b, 128, 128)),
                  Words(a.rows() * b.rows(), std::bit_cast<u32>(expected)));
  }
}

TEST(Wgmma, MultipliesFromSharedMemory) { expect_products(of_halves(false)); }

TEST(Wgmma, MultipliesFromRegisters) { expect_products(of_halves(true)); }

TEST(Wgmma, MultipliesMnMajorOperands) { expect_products(of_mn_major_halves()); }

TEST(Wgmma, MultipliesTf32AndIgnoresItsLowBits) { expect_products(of_tf32()); }

TEST(Wgmma, MultipliesInt8) { expect_products(of_int8()); }

TEST(Wgmma, MultipliesEachPairOfFp8AndBf8) { expect_products(of_fp8()); }

TEST(Wgmma, MultipliesFp8AndBf8FromRegisters) { expect_products(from_registers(of_fp8())); }

TEST(Wgmma, MultipliesASparseA) {
  for (const Instruction& instruction : of_sparse_forms()) {
    const SparseFactor a = pruned(random_a(instruction.form));
    const Factor b = random_b(instruction.form);
    const Words sums = product_fragments(a.dense, b);
    for (const auto& [a_swizzle, b_swizzle] : {std::pair{0, 0}, {0, 128}, {32, 64}, {128, 128}}) {
      SCOPED_TRACE(fmt::format("swizzles {} and {}", a_swizzle, b_swizzle));
      const Call call = call_of(instruction, a.kept, b, a_swizzle, b_swizzle, &a);
      expect_output(Arch::sm90, kernels_of(of_sparse_forms()), call, sums);
    }
  }
}

TEST(Wgmma, WrapsItsIntegerSums) {
  constexpr int kStart = std::numeric_limits<int>::max();
  const Instruction instruction = of_int8().front();
  const Factor a = random_a(instruction.form);
  const Factor b = random_b(instruction.form);
  Words sums = product_fragments(a, b);
  for (u32& sum : sums) sum += u32{kStart};
  expect_output(Arch::sm90, kernels_of(of_int8()), adding_to(kStart, call_of(instruction, a, b, 128, 128)), sums);
}

TEST(Wgmma, SumsFp8ExactlyInThirteenBits) { expect_fp8_sums(8191 - 128, 8191); }

// fp32 would hold every one of these sums.
TEST(Wgmma, LosesSmallFp8ProductsBesideALargeSum) { expect_fp8_sums(0x1p20F, 0x1p20F); }

TEST(Wgmma, ReadsWhatAProducerLoadsThroughTma) {
  const Pipeline pipeline = make_pipeline();
  expect_output(Arch::sm90, pipeline.kernels, pipeline.call, pipeline.expected);
}

}  // namespace
}  // namespace kachel::detail::test
