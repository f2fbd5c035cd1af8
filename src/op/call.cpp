#include "op/call.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "op/overlap.hpp"
#include "runtime/load_kernels.hpp"

namespace kachel::detail::op {
namespace {

void check_value(const Parameter& parameter, const Slot& slot) {
  if (const auto* choice = std::get_if<Choice>(&slot); choice != nullptr && *choice->value >= choice->names.size()) {
    throw BadCall(
        fmt::format("{} is {}. Use one of {}", parameter.name, *choice->value, fmt::join(choice->names, ", ")));
  }
  const auto* always = std::get_if<float*>(&slot);
  const auto* maybe = std::get_if<std::optional<float>*>(&slot);
  const float number = always != nullptr ? **always : maybe != nullptr ? (*maybe)->value_or(0) : 0;
  if (!std::isfinite(number)) throw BadCall(fmt::format("{} is {}. Use a finite number", parameter.name, number));
}

void name_arrays(const Parameter& parameter, const Slot& slot) {
  if (const auto* array = std::get_if<Array*>(&slot)) {
    (*array)->name = parameter.name;
    if (**array || parameter.is_optional || parameter.is_returned()) return;
    throw BadCall(fmt::format("{} is missing. Give an array", parameter.name));
  }
  if (parameter.is_named) return;
  int index = 0;
  for (Array& array : *std::get<ArrayList*>(slot)) array.name = {parameter.name, index++};
}

/// The device of a call is that of its weight, or else of its first array.
struct Home {
  std::optional<Device> device;
  ArgumentName owner;

  void settle(Device where, ArgumentName name) {
    if (device) return;
    device = where;
    owner = name;
  }
};

void check_output(const CallRef& call, const Parameter& parameter, const Array& out) {
  check_writable(out.name, out);
  bool has_passed_out = false;
  call.for_each_array([&](const Parameter& other_parameter, const Array& other) {
    has_passed_out = has_passed_out || &other == &out;
    if (other.is_fresh() || (other_parameter.is_written() && has_passed_out)) return;
    if (other_parameter.name == parameter.shares_with && have_same_elements(out, other)) return;
    check_apart(out.name, out, other.name, other);
  });
}

ScratchSource scratch_of(const CallRef& call, const RunOptions& options) {
  if (options.workspace == nullptr) return {options.allocate};
  if (reinterpret_cast<std::uintptr_t>(options.workspace) % 16 != 0) {
    throw BadCall(fmt::format("workspace is at {}. Align it to 16 bytes", options.workspace));
  }
  const auto lend = [&call, memory = options.workspace](std::size_t bytes) {
    const ConstTensor used(memory, Type::uint8, {}, {static_cast<std::int64_t>(bytes)});
    call.for_each_array(
        [&](const Parameter&, const Array& array) { check_apart("workspace", used, array.name, array); });
    return memory;
  };
  return {lend, options.workspace_bytes};
}

void launch_through(const CallRef& call, Launcher& launcher) {
  bool has_work = false;
  call.for_each_array([&](const Parameter& parameter, const Array& array) {
    has_work = has_work || (parameter.is_written() && !has_no_elements(array.shape));
    if (launcher.checks_accesses()) launcher.allow(region_of(array, parameter.is_written()));
  });
  if (has_work) {
    call.entry().launch(call.arguments(), launcher);
  } else {
    call.entry().check_constraints(launcher.constraints());
  }
}

/// The call has passed check_arguments.
Rehearsal rehearse_checked(const CallRef& call, const Hardware& hardware, Target* target, std::string_view config) {
  int index = 0;
  call.for_each_array([&](const Parameter&, Array& array) {
    if (array.data == nullptr) array.data = imagined_address(++index % (1 << 14));
  });
  Rehearsal rehearsal;
  Launcher launcher(rehearsal, hardware, target, config);
  launch_through(call, launcher);
  return rehearsal;
}

}  // namespace

PackOptions pack_options_for(const WeightInfo& info) {
  return {.group_size = info.group_size == 0 ? std::nullopt : std::optional(info.group_size),
          .group_rows = info.group_rows,
          .experts = info.experts,
          .sparse = info.sparse,
          .gated = info.gated,
          .symmetric = !info.has_zeros,
          .activations = info.two_level ? std::optional(Type::int8) : std::nullopt};
}

Slot CallRef::operator[](std::string_view name) const {
  const auto found = std::ranges::find(entry_->parameters(), name, &Parameter::name);
  if (found != entry_->parameters().end()) return (*this)[*found];
  throw BadCall(fmt::format("{} has no parameter '{}'", entry_->name(), name));
}

OwnedCall OwnedCall::sample(const Operator& entry, std::uint64_t seed, SampleSize size) {
  Sampler sampler(seed, size);
  return {entry, entry.sample(sampler)};
}

Device check_arguments(const CallRef& call, ShapeTrace* trace) {
  Home home;
  for (const Parameter& parameter : call.entry().parameters()) {
    const Slot slot = call[parameter];
    if (parameter.role != Parameter::Role::value) {
      name_arrays(parameter, slot);
    } else if (const auto* weight = std::get_if<WeightArgument*>(&slot)) {
      if ((*weight)->target != nullptr) home.settle((*weight)->target->device(), "the weight");
    } else {
      check_value(parameter, slot);
    }
  }
  call.for_each_array([&](const Parameter&, const Array& array) {
    if (array.is_fresh()) return;
    home.settle(array.device, array.name);
    check_layout(array.name, array, *home.device, home.owner);
  });
  const Device device = home.device.value_or(Device::cpu());
  Results results(device, trace);
  call.entry().check(call.arguments(), results);
  return device;
}

void check_addresses(const CallRef& call) {
  call.for_each_array([&](const Parameter& parameter, const Array& array) {
    if (array.is_fresh()) return;
    check_address(array.name, array);
    if (parameter.is_written()) check_output(call, parameter, array);
  });
}

Target& target_of(const CallRef& call, Device device, std::string_view name) {
  Target* target = nullptr;
  call.for_each_weight([&](const Parameter&, const WeightArgument& weight) { target = weight.target; });
  return target != nullptr ? *target : target_named(name, device);
}

void launch_checked(const CallRef& call, Target& target, const RunOptions& options) {
  Launcher launcher(target, options.config, options.stream, scratch_of(call, options));
  launch_through(call, launcher);
}

void run_call(const CallRef& call, const RunOptions& options) {
  const Device device = check_arguments(call);
  check_addresses(call);
  launch_checked(call, target_of(call, device, options.target), options);
}

Rehearsal rehearse(const CallRef& call, const Hardware& hardware, std::string_view config) {
  const OwnedCall copy(call);
  check_arguments(copy);
  return rehearse_checked(copy, hardware, nullptr, config);
}

Rehearsal rehearse(const CallRef& call, const RunOptions& options) {
  const OwnedCall copy(call);
  Target& target = target_of(copy, check_arguments(copy), options.target);
  return rehearse_checked(copy, target.hardware(), &target, options.config);
}

int warm_up_call(const CallRef& call, const RunOptions& options) {
  const OwnedCall copy(call);
  Target& target = target_of(copy, check_arguments(copy), options.target);
  std::vector<KernelSource> sources = rehearse_checked(copy, target.hardware(), &target, options.config).kernels();
  std::ranges::move(copy.entry().kernels_for_other_sizes(copy.arguments(), target.hardware(), options.config),
                    std::back_inserter(sources));
  return compile_all(target, std::move(sources));
}

int compile_all(Target& target, std::vector<KernelSource> sources) {
  std::ranges::sort(sources, {}, &KernelSource::text);
  sources.erase(std::ranges::unique(sources, {}, &KernelSource::text).begin(), sources.end());
  load_kernels(target, sources);
  return static_cast<int>(sources.size());
}

double bytes_moved(const CallRef& call) {
  double bytes = 0;
  call.for_each_array([&](const Parameter&, const Array& array) {
    // An input that broadcasts has fewer bytes than elements.
    bytes += std::min(static_cast<double>(count_elements(array.shape)) * bytes_of(array.type),
                      static_cast<double>(region_of(array).bytes));
  });
  call.for_each_weight([&](const Parameter&, const WeightArgument& weight) {
    if (weight.packed != nullptr) bytes += static_cast<double>(weight.packed->bytes());
  });
  return bytes;
}

}  // namespace kachel::detail::op
