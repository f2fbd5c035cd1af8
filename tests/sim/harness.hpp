// Runs small kernels that are given as text. Many share one compilation, since each takes about a second.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/target.hpp"
#include "sim/simulator.hpp"

namespace kachel::detail::test {

using Words = std::vector<u32>;

/// What the output holds where a kernel wrote nothing, and the simulator's shared memory where it is undefined.
inline constexpr u32 kUnwritten = 0xffffffffU;

/// Device functions `void name(const Arguments&)`. The text can use what harness.cpp's prelude defines.
struct Kernels {
  std::string text;
  std::vector<std::string> names;
  int most_threads = 256;

  KernelSource source() const;
  /// Such as "kernel.cpp:12", for the first line of the source that has this part.
  std::string line_with(const std::string& part) const;
};

struct Call {
  std::string name;
  int blocks = 1;
  int threads = 32;
  int cluster = 1;
  int shared_bytes = 0;
  bool overlap = false;
  bool input_readable_early = false;
  std::array<int, 4> options = {};
  Words input = {};
  std::size_t output_words = 1;
  std::optional<TensorMapSpec> input_map = {};  ///< of the input, so `data` stays empty
  std::optional<TensorMapSpec> output_map = {};
};

/// Returns the output.
Words execute(Target& target, const Kernels& kernels, const Call& call);

/// On each test target that has the instructions of `arch`, under each completion. Skips the test if there is none.
void on_targets(Arch arch, const std::function<void(Target&)>& body);

void expect_output(Arch arch, const Kernels& kernels, const Call& call, const Words& expected);

Target& simulator(Arch arch, Completion completion);

/// Switches the checker, which is on in all tests, until the end of the scope.
class Checking {
 public:
  explicit Checking(bool on) : was_on_(set_sim_checking(on)) {}
  Checking(const Checking&) = delete;
  Checking& operator=(const Checking&) = delete;
  ~Checking() { set_sim_checking(was_on_); }

 private:
  bool was_on_;
};

/// What the checker finds in the call on sm90, if anything.
std::optional<sim::Finding> finding_of(const Kernels& kernels, const Call& call, Completion completion);

Words random_words(std::size_t count, u32 seed = 1);

/// As the codes lie in memory.
Words pack_codes(Type type, const std::vector<u32>& codes);
Words pack_halves(const std::vector<u32>& halves);

std::size_t bytes_of(Type type);

/// A row-major matrix with K along its rows, so B is transposed.
struct Factor {
  Type type = Type::fp16;
  std::size_t depth = 0;
  std::vector<u32> codes;

  std::size_t rows() const { return codes.size() / depth; }
  std::size_t step() const { return 32 / bytes_of(type); }  ///< the K of one instruction
  float value(std::size_t row, std::size_t k) const;

  /// One lane's registers for the instruction that starts at `row` and `k`.
  Words a_fragment(std::size_t row, std::size_t k, std::size_t lane) const;
  Words b_fragment(std::size_t row, std::size_t k, std::size_t lane) const;
};

/// Values whose products a matrix instruction sums exactly: any int8, and otherwise whole numbers from -4 to 4.
/// fp32 stands for tf32, and has noise in the bits that tf32 ignores.
Factor random_factor(Type type, std::size_t rows, std::size_t depth, u32 seed);

/// A matrix with at most two values in every four along K.
struct SparseFactor {
  Factor dense;
  Factor kept;              ///< the two of every four
  std::vector<u32> places;  ///< a nibble for every four

  /// One lane's word for the instruction that starts at `row` and at `k` of the dense matrix. A lane that the selector
  /// passes over gets zeros, which are not valid.
  u32 metadata(std::size_t row, std::size_t k, std::size_t lane, int selector) const;
};

/// Keeps two random places of every four.
SparseFactor pruned(const Factor& factor);

/// The accumulators of each thread in turn for a x transpose(b), where each warp has 16 rows. They are fp32, or
/// int32 for int8.
Words product_fragments(const Factor& a, const Factor& b);

/// Where a byte of a tile with rows of `row_bytes` lies. Eight rows make one period of every swizzle.
std::size_t swizzled_offset(std::size_t row, std::size_t byte, std::size_t row_bytes, int swizzle_bytes);

void append(Words& words, const Words& more);

}  // namespace kachel::detail::test
