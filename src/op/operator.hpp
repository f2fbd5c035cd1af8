// An entry in the table of operators.
//
// An entry is a struct whose data members are one call's arguments and results. It has these further members:
//
//   static constexpr std::string_view kName = "softmax";
//   static Parameters parameters();          lists the data members, in the order in which Python passes them
//   void check(Results&);                    refuses a bad call and defines the results. It never looks at an address
//   void launch(Launcher&) const;            plans and launches. It is not called if every result is empty
//   ExpectedRow reference(const Array& result, const Extents& index) const;   one row of one result, in fp64
//   static Entry sample(Sampler&);           draws a valid call, whose arrays have types and shapes but no memory
//
// What holds for all operators is checked for it: the arrays' ranges, devices, addresses and overlap, that numbers are
// finite, and that enumerations are in range. These members are optional:
//
//   double operations() const;               counts a multiply-add as two, where arithmetic limits the speed
//   double error_bound() const;              bounds the relative_error of a result on random data
//   std::optional<double> sample_value(const Array& input, std::int64_t index, double uniform) const;
//                                            fills an input that cannot hold just any values, from a number in [0, 1)
//   std::vector<KernelSource> kernels_for_other_sizes(const Hardware&, std::string_view constraints) const;
//                                            adds to warm_up, where the kernel depends on the number of rows
//   using Config = ...;                      lets a call with empty results have its constraints checked too
#pragma once

#include <memory>

#include "op/launcher.hpp"
#include "op/reference.hpp"
#include "op/results.hpp"
#include "op/sampler.hpp"

namespace kachel::detail::op {

/// An entry without its type. Each `call` points at the entry's struct.
class Operator {
 public:
  Operator(std::string_view name, Parameters parameters) : name_(name), parameters_(std::move(parameters)) {}
  Operator(const Operator&) = delete;
  Operator& operator=(const Operator&) = delete;
  virtual ~Operator() = default;

  std::string_view name() const { return name_; }
  const Parameters& parameters() const { return parameters_; }

  /// Copies a call, or for null makes one with the defaults.
  virtual std::shared_ptr<void> copy(const void* call) const = 0;
  /// Lends `body` a call with the defaults, which lies on the stack.
  virtual void with_new_call(const std::function<void(void* call)>& body) const = 0;
  virtual std::shared_ptr<void> sample(Sampler& sampler) const = 0;

  virtual void check(void* call, Results& results) const = 0;
  virtual void check_constraints(std::string_view constraints) const = 0;
  virtual void launch(const void* call, Launcher& launcher) const = 0;
  virtual ExpectedRow reference(const void* call, const Array& result, const Extents& index) const = 0;
  virtual double operations(const void* call) const = 0;
  virtual std::optional<double> error_bound(const void* call) const = 0;
  virtual std::optional<double> sample_value(const void* call, const Array& input, std::int64_t index,
                                             double uniform) const = 0;
  virtual std::vector<KernelSource> kernels_for_other_sizes(const void* call, const Hardware& hardware,
                                                            std::string_view constraints) const = 0;

 private:
  std::string_view name_;
  Parameters parameters_;
};

template <class Entry>
class OperatorOf final : public Operator {
 public:
  OperatorOf() : Operator(Entry::kName, Entry::parameters()) {}

  std::shared_ptr<void> copy(const void* call) const override {
    return call == nullptr ? std::make_shared<Entry>() : std::make_shared<Entry>(of(call));
  }
  void with_new_call(const std::function<void(void*)>& body) const override {
    Entry call;
    body(&call);
  }
  std::shared_ptr<void> sample(Sampler& sampler) const override {
    return std::make_shared<Entry>(Entry{Entry::sample(sampler)});
  }

  void check(void* call, Results& results) const override { static_cast<Entry*>(call)->check(results); }
  void check_constraints([[maybe_unused]] std::string_view constraints) const override {
    if constexpr (requires { typename Entry::Config; }) (void)Constraints<typename Entry::Config>(constraints);
  }
  void launch(const void* call, Launcher& launcher) const override { of(call).launch(launcher); }
  ExpectedRow reference(const void* call, const Array& result, const Extents& index) const override {
    return of(call).reference(result, index);
  }
  double operations(const void* call) const override {
    if constexpr (requires { of(call).operations(); }) return of(call).operations();
    return 0;
  }
  std::optional<double> error_bound(const void* call) const override {
    if constexpr (requires { of(call).error_bound(); }) return of(call).error_bound();
    return std::nullopt;
  }
  std::optional<double> sample_value(const void* call, const Array& input, std::int64_t index,
                                     double uniform) const override {
    if constexpr (requires { &Entry::sample_value; }) return of(call).sample_value(input, index, uniform);
    return std::nullopt;
  }
  std::vector<KernelSource> kernels_for_other_sizes(const void* call, const Hardware& hardware,
                                                    std::string_view constraints) const override {
    if constexpr (requires { &Entry::kernels_for_other_sizes; }) {
      return of(call).kernels_for_other_sizes(hardware, constraints);
    }
    return {};
  }

 private:
  static const Entry& of(const void* call) { return *static_cast<const Entry*>(call); }
};

template <class Entry>
const Operator& operator_of() {
  static Once<OperatorOf<Entry>> instance;
  return instance.get([] { return OperatorOf<Entry>(); });
}

}  // namespace kachel::detail::op
