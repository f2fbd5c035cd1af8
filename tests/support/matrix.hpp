// Matrices inside poisoned buffers, random values for them, and choices of targets.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "support/process.hpp"
#include "support/target.hpp"

namespace kachel::detail::test {

/// Where a matrix lies in its buffer.
struct Placement {
  int offset = 0;   ///< elements past an aligned address
  int row_gap = 0;  ///< unused elements after each row, or after each column if `column_major`
  int spacing = 1;  ///< from one element of a row to the next
  bool column_major = false;
  bool backwards = false;  ///< the rows run from the last to the first
};

/// A matrix in a target's memory. All around it and in its gaps every byte is 0xff, which is NaN in each float type.
class PoisonedMatrix {
 public:
  PoisonedMatrix(Target& target, Type type, std::int64_t rows, std::int64_t cols, Placement placement = {});
  /// Rounds the row-major values to the type.
  PoisonedMatrix(Target& target, Type type, std::int64_t rows, std::int64_t cols, const std::vector<float>& values,
                 Placement placement = {});

  const Matrix& view() const { return view_; }
  ConstVector as_vector() const;
  std::vector<float> values() const;
  /// Whether every byte outside the matrix is still 0xff.
  bool surroundings_intact() const;

 private:
  std::size_t byte_of(std::int64_t index) const;

  Matrix view_;
  std::int64_t first_ = 0;
  DeviceArray<std::uint8_t> buffer_;
};

enum class Data : std::uint8_t {
  random,  ///< normal values; the error must stay under the contract's bound
  exact,   ///< small integers and power-of-two scales; the result must be the reference, rounded once
};

std::string describe(const Placement& p);
std::vector<float> make_values(std::int64_t count, Type type, Data data, std::mt19937& random);
float rounded(Type type, double value);

/// That the call throws, with all the parts in its message.
template <class Exception, class Call, class... Parts>
void expect_error(const Call& call, const Parts&... parts) {
  EXPECT_THAT(call, throws_with<Exception>(parts...));
}

/// Whether there is time for every case at its full size: with KACHEL_TEST_ALL, or on a GPU.
bool is_thorough(const Target& target);

/// Whether to run the case with this number: all if is_thorough, and otherwise one in `one_in`.
bool is_sampled(const Target& target, std::size_t number, std::size_t one_in);

/// The targets of test_targets() that have the specialised loop and clusters.
std::vector<Target*> hopper_targets();

/// A number that stays the same for the running test and test_seed().
std::size_t number_of_this_test();

/// test_targets(), and each of amd_targets() in one test of so many. With KACHEL_TEST_ALL, in all.
std::vector<Target*> gemm_targets(std::size_t amd_in_one_of = 6);

/// The same without sim:sm80: for what does not depend on NVIDIA's instruction set.
std::vector<Target*> main_targets(std::size_t amd_in_one_of = 12);

}  // namespace kachel::detail::test
