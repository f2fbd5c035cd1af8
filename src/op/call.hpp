// One call of any operator, and the one way that it goes: check, allocate the results, plan, launch.
#pragma once

#include "op/operator.hpp"

namespace kachel::detail::op {

/// Refers to an entry's struct, which must outlive it.
class CallRef {
 public:
  CallRef(const Operator& entry, void* arguments) : entry_(&entry), arguments_(arguments) {}
  template <class Entry>
    requires requires { Entry::kName; }
  // NOLINTNEXTLINE(google-explicit-constructor): like a span, it stands in for what it refers to
  CallRef(Entry& call) : CallRef(operator_of<Entry>(), &call) {}

  const Operator& entry() const { return *entry_; }
  void* arguments() const { return arguments_; }
  Slot operator[](const Parameter& parameter) const { return parameter.in(arguments_); }
  /// Throws BadCall if the operator has no such parameter.
  Slot operator[](std::string_view name) const;

  /// Calls visit(parameter, array) for each array that the call has, also in its lists.
  template <class Visit>
  void for_each_array(const Visit& visit) const {
    for (const Parameter& parameter : entry_->parameters()) {
      for (Array& array : arrays_of(parameter)) {
        if (array) visit(parameter, array);
      }
    }
  }

  template <class Visit>
  void for_each_weight(const Visit& visit) const {
    for (const Parameter& parameter : entry_->parameters()) {
      if (parameter.is_weight) visit(parameter, *static_cast<WeightArgument*>(parameter.member_of(arguments_)));
    }
  }

  /// It has one array or a list's, and none for another kind of parameter.
  std::span<Array> arrays_of(const Parameter& parameter) const {
    if (parameter.role == Parameter::Role::value) return {};
    void* const member = parameter.member_of(arguments_);
    return parameter.is_list ? std::span(*static_cast<ArrayList*>(member)) : std::span(static_cast<Array*>(member), 1);
  }

 protected:
  const Operator* entry_;
  void* arguments_;
};

/// Owns an entry's struct. A copy has arguments of its own, which refer to the same memory.
class OwnedCall : public CallRef {
 public:
  /// Its arguments have their defaults.
  explicit OwnedCall(const Operator& entry) : OwnedCall(entry, entry.copy(nullptr)) {}
  explicit OwnedCall(const CallRef& other) : OwnedCall(other.entry(), other.entry().copy(other.arguments())) {}
  OwnedCall(const OwnedCall& other) : OwnedCall(static_cast<const CallRef&>(other)) {}
  OwnedCall(OwnedCall&&) = default;
  OwnedCall& operator=(const OwnedCall& other) { return *this = OwnedCall(other); }
  OwnedCall& operator=(OwnedCall&&) = default;
  ~OwnedCall() = default;

  /// The same seed always draws the same call. Its arrays have no memory, and its results are not defined yet.
  static OwnedCall sample(const Operator& entry, std::uint64_t seed, SampleSize size);

 private:
  OwnedCall(const Operator& entry, std::shared_ptr<void> owned)
      : CallRef(entry, owned.get()), owned_(std::move(owned)) {}

  std::shared_ptr<void> owned_;
};

struct RunOptions {
  Stream stream = nullptr;
  std::string_view config = {};
  std::string_view target = {};  ///< A packed weight's own target goes before this.
  void* workspace = nullptr;     ///< The caller's own scratch is checked against the arrays.
  std::size_t workspace_bytes = 0;
  std::function<void*(std::size_t bytes)> allocate = {};  ///< It gives the scratch if there is no workspace.
};

/// Takes the fields of RunOptions that a public struct of options has, and refers to its texts.
template <class Options>
RunOptions run_options(const Options& options) {
  RunOptions result{.stream = options.stream};
  if constexpr (requires { options.config; }) result.config = options.config;
  if constexpr (requires { options.target; }) result.target = options.target;
  if constexpr (requires { options.workspace; }) {
    result.workspace = options.workspace;
    result.workspace_bytes = options.workspace_bytes;
  }
  return result;
}

/// Checks all that needs no address, and defines the results. Those that the caller did not give are then fresh, and
/// wait for their memory. Returns the call's device.
Device check_arguments(const CallRef& call, ShapeTrace* trace = nullptr);

/// Checks the addresses, and that no given result overlaps itself or another array.
void check_addresses(const CallRef& call);

/// The call has passed check_arguments. A packed weight's target goes before the named one and the device's own.
Target& target_of(const CallRef& call, Device device, std::string_view name);

/// The call has passed both checks, and all its arrays have memory.
void launch_checked(const CallRef& call, Target& target, const RunOptions& options);

/// Checks and launches a call whose results are all given.
void run_call(const CallRef& call, const RunOptions& options);

/// A public C++ function is this one line.
template <class Entry, class Options>
void run(Entry call, const Options& options) {
  run_call(call, run_options(options));
}

/// Says what the call would launch with all the scratch that it wants. An array without an address counts as aligned.
/// Throws BadCall as the call would, except for its addresses.
Rehearsal rehearse(const CallRef& call, const Hardware& hardware, std::string_view config);

/// The same on the call's own target, whose cached plans make that quick. Of the options it takes config and target.
Rehearsal rehearse(const CallRef& call, const RunOptions& options);

/// A public query for a call's workspace is this one line.
template <class Entry, class Options>
std::size_t workspace_bytes(Entry call, const Options& options) {
  return rehearse(call, run_options(options)).scratch_bytes;
}

/// Compiles, in parallel, the kernels that the call needs with any number of rows. Returns how many that is.
int warm_up_call(const CallRef& call, const RunOptions& options);

/// Compiles the kernels in parallel. Returns how many different ones that is.
int compile_all(Target& target, std::vector<KernelSource> sources);

/// The bytes that a checked call must read and write at least. A weight counts only if it is packed.
double bytes_moved(const CallRef& call);

}  // namespace kachel::detail::op
