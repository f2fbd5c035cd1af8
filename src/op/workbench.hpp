// Gives a described call its memory and random values on a target, so that it can be run, verified and timed.
#pragma once

#include <deque>

#include "op/call.hpp"
#include "op/verifier.hpp"

namespace kachel::detail::op {

struct WorkbenchOptions {
  std::uint64_t seed = 1;
  /// The inputs hold integers from -3 to 3, whose sums are exact. Otherwise floats lie between -1 and 1.
  bool small_integers = false;
  /// It may change an array's strides, and returns by how many elements its address lies past an aligned one. It sees
  /// each input, and each result once that is defined. To make a result the caller's own, it sets its state to given.
  std::function<std::int64_t(const Parameter&, Array&)> place = {};
  /// It packs the weights in place of random_weight.
  std::function<PackedWeight(const WeightInfo&, Target&, std::uint64_t seed)> make_weight = {};
};

/// Writes a described input's values into host memory at `to`, which has the input's type and shape.
void fill_input(const CallRef& call, const Array& input, const Tensor& to, std::uint64_t seed, bool small_integers);

/// Packs random values as the described weight.
PackedWeight random_weight(const WeightInfo& info, Target& target, std::uint64_t seed, bool small_integers);

/// Around and between the elements of each array, and in a fresh result, every byte is 0xff, which is a NaN. An int32
/// result has kUnwrittenInt32Byte instead. A given result holds random values.
class Workbench {
 public:
  /// The description's addresses and devices are ignored. Throws BadCall for a bad call, before it allocates.
  Workbench(Target& target, const CallRef& description, const WorkbenchOptions& options = {});
  Workbench(const Workbench&) = delete;
  Workbench& operator=(const Workbench&) = delete;

  Target& target() const { return *target_; }
  const WorkbenchOptions& options() const { return options_; }
  /// It has passed its checks.
  const CallRef& call() const { return call_; }

  /// Runs the call with all the scratch that it wants. A run that follows one with the same config allocates nothing.
  void run(std::string_view config = {}, Stream stream = nullptr);

  /// Puts the results back as they were at first.
  void reset_results();

  /// Names an array that has changed where it must not: an input anywhere, or a result outside of its elements.
  std::optional<std::string> find_stray_write() const;

  /// Gives the verifier's verdict on the last run, which also fails if that wrote around or between a result's
  /// elements.
  Verdict verify(const Verifier& verifier) const;

 private:
  struct Buffer {
    Array* array;
    bool is_result;
    std::uint64_t seed;
    std::size_t first_byte;  ///< The array's element with index 0 lies here.
    std::size_t bytes;
    std::shared_ptr<void> memory;
  };

  void allocate(Array& array, bool is_result, std::int64_t offset);
  std::vector<char> first_contents(const Buffer& buffer) const;
  void upload(const Buffer& buffer) const;
  std::int64_t count_stray_writes(const Buffer& buffer) const;

  Target* target_;
  OwnedCall call_;
  WorkbenchOptions options_;
  std::deque<PackedWeight> weights_;
  std::vector<Buffer> buffers_;
  std::vector<std::shared_ptr<void>> scratch_;
  std::size_t scratch_bytes_ = 0;
};

/// Times a call on a GPU by replaying a graph that walks through copies of it. With one copy, each call would find its
/// arrays in the L2 cache and seem to beat the memory's limit.
class Stopwatch {
 public:
  /// The workbench is the first copy, and must outlive this. There are fewer copies if the memory runs out.
  explicit Stopwatch(Workbench& first);

  int copies() const { return static_cast<int>(others_.size()) + 1; }
  double seconds(std::string_view config = {}, Replays replays = {});

 private:
  void run_all(std::string_view config, Stream stream);

  Workbench* first_;
  std::deque<Workbench> others_;
};

}  // namespace kachel::detail::op
