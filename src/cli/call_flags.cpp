#include "cli/call_flags.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <limits>

#include "cli/values.hpp"
#include "ops/weight/format.hpp"
#include "runtime/sim_target.hpp"

namespace kachel::detail::cli {
namespace {

// Each kind of argument has three overloads: form_of for --help, read_into for a typed text, and texts_of to write it.

using Texts = std::vector<std::string>;
using std::string_view;

/// An array cannot hold the types of 4 bits.
std::vector<Type> element_types() {
  std::vector<Type> types;
  for (int number = 0; number < kTypeCount; ++number) {
    if (bits_of(static_cast<Type>(number)) >= 8) types.push_back(static_cast<Type>(number));
  }
  return types;
}

Extents parse_extents(string_view flag, string_view text, char separator, std::int64_t lowest, string_view fix) {
  Extents extents;
  if (text.empty()) return extents;
  for (const string_view item : split(text, separator)) {
    extents.push_back(parse_integer(flag, item, lowest, std::numeric_limits<std::int64_t>::max(), fix));
  }
  return extents;
}

Extents parse_shape(string_view flag, string_view text) {
  return parse_extents(flag, text, 'x', 0, "Write a shape as whole numbers with an x between, such as 4x128");
}

constexpr std::int64_t kLowestInteger = -std::numeric_limits<std::int64_t>::max();

std::string form_of(const bool* /*value*/) { return ""; }
void read_into(bool* value, string_view /*flag*/, string_view text) { *value = text == "true"; }
Texts texts_of(const bool* value) { return {*value ? "true" : "false"}; }

std::string form_of(const std::int64_t* /*value*/) { return "INTEGER"; }
void read_into(std::int64_t* value, string_view flag, string_view text) {
  *value = parse_integer(flag, text, kLowestInteger, -kLowestInteger, "Give a whole number");
}
Texts texts_of(const std::int64_t* value) { return {fmt::to_string(*value)}; }

std::string form_of(const float* /*value*/) { return "NUMBER"; }
void read_into(float* value, string_view flag, string_view text) { *value = parse_factor(flag, text); }
Texts texts_of(const float* value) { return {fmt::to_string(*value)}; }

std::string form_of(const std::string* /*value*/) { return "TEXT"; }
void read_into(std::string* value, string_view /*flag*/, string_view text) { *value = text; }
Texts texts_of(const std::string* value) { return {*value}; }

std::string form_of(const Type* /*value*/) { return "TYPE"; }
void read_into(Type* value, string_view flag, string_view text) { *value = parse_choice(flag, text, element_types()); }
Texts texts_of(const Type* value) { return {name_of(*value)}; }

std::string form_of(const Extents* /*value*/) { return "INTEGER,..."; }
void read_into(Extents* value, string_view flag, string_view text) {
  *value = parse_extents(flag, text, ',', kLowestInteger, "Give whole numbers with commas between, such as 2,0,1");
}
Texts texts_of(const Extents* value) { return {fmt::to_string(fmt::join(*value, ","))}; }

std::string form_of(op::Choice choice) { return names_of(choice.names); }
void read_into(op::Choice choice, string_view flag, string_view text) {
  *choice.value = std::ranges::find(choice.names, parse_choice(flag, text, choice.names)) - choice.names.begin();
}
Texts texts_of(op::Choice choice) { return {choice.names[*choice.value]}; }

template <class Value>
std::string form_of(const std::optional<Value>* /*value*/) {
  return form_of(static_cast<const Value*>(nullptr));
}
template <class Value>
void read_into(std::optional<Value>* value, string_view flag, string_view text) {
  read_into(&value->emplace(), flag, text);
}
template <class Value>
Texts texts_of(const std::optional<Value>* value) {
  return *value ? texts_of(&**value) : Texts();
}

std::string form_of(const op::Array* /*array*/) { return "TYPE:SHAPE"; }
void read_into(op::Array* array, string_view flag, string_view text) {
  const std::vector<string_view> parts = split(text, ':');
  if (parts.size() < 2 || parts.size() > 3) throw bad_value(flag, text, "Write TYPE:SHAPE, such as bf16:4x128");
  const Extents shape = parse_shape(flag, parts[1]);
  const Extents strides = parse_extents(flag, parts.size() == 3 ? parts[2] : "", 'x', kLowestInteger,
                                        "Write strides as whole numbers with an x between, such as 1x4");
  if (!strides.empty() && strides.size() != shape.size()) throw bad_value(flag, text, "Give each dimension a stride");
  *array = ConstTensor(nullptr, parse_choice(flag, parts[0], element_types()), Device::cpu(), shape, strides);
}
std::string array_text(const op::Array& array) {
  const bool is_dense = array.strides == dense_strides(array.shape);
  return fmt::format("{}:{}{}", name_of(array.type), fmt::join(array.shape, "x"),
                     is_dense ? "" : fmt::format(":{}", fmt::join(array.strides, "x")));
}
Texts texts_of(const op::Array* array) { return *array ? Texts{array_text(*array)} : Texts(); }

std::string form_of(const op::ArrayList* /*list*/) { return "TYPE:SHAPE"; }
void read_into(op::ArrayList* list, string_view flag, string_view text) {
  read_into(&list->emplace_back(), flag, text);
}
Texts texts_of(const op::ArrayList* list) {
  Texts texts;
  for (const op::Array& array : *list) texts.push_back(array_text(array));
  return texts;
}

void read_weight_option(WeightInfo& info, string_view flag, string_view option) {
  if (option.starts_with("group=")) {
    const GroupOption group = parse_group(flag, option.substr(option.find('=') + 1));
    info.group_size = group.size;
    info.group_rows = group.rows;
    return;
  }
  bool* const is_set = option == "zeros"       ? &info.has_zeros
                       : option == "sparse"    ? &info.sparse
                       : option == "gated"     ? &info.gated
                       : option == "two-level" ? &info.two_level
                                               : nullptr;
  if (is_set == nullptr)
    throw bad_value(flag, option, "After the shape, use group=[ROWSx]SIZE, zeros, two-level, sparse or gated");
  *is_set = true;
}

std::string form_of(const op::WeightArgument* /*weight*/) { return "FORMAT:[Ex]NxK"; }
void read_into(op::WeightArgument* weight, string_view flag, string_view text) {
  const std::vector<string_view> items = split(text, ',');
  const std::vector<string_view> parts = split(items[0], ':');
  const Extents shape = parts.size() == 2 ? parse_shape(flag, parts[1]) : Extents{};
  if (shape.size() < 2 || shape.size() > 3 || std::ranges::max(shape) > kLargestSize) {
    throw bad_value(flag, text, "Write FORMAT:NxK or FORMAT:ExNxK with sizes below 2^31, such as int4:4096x4096");
  }
  WeightInfo& info = weight->info;
  info = {
      .format = parse_choice(flag, parts[0], all_formats()).format, .n = shape[shape.size() - 2], .k = shape.back()};
  if (shape.size() == 3) info.experts = shape[0];
  for (const string_view option : std::span(items).subspan(1)) read_weight_option(info, flag, option);
}
Texts texts_of(const op::WeightArgument* weight) {
  const WeightInfo& info = weight->info;
  std::string text = fmt::format("{}:{}", name_of(info.format), fmt::join(weight->shape(), "x"));
  if (info.group_size != 0) {
    text +=
        fmt::format(",group={}{}", info.group_rows == 1 ? "" : fmt::format("{}x", info.group_rows), info.group_size);
  }
  return {text + (info.has_zeros ? ",zeros" : "") + (info.two_level ? ",two-level" : "") +
          (info.sparse ? ",sparse" : "") + (info.gated ? ",gated" : "")};
}

std::string flag_of(const op::Parameter& parameter) {
  std::string flag = fmt::format("--{}", parameter.name);
  std::ranges::replace(flag, '_', '-');
  return flag;
}

bool has_flag(const op::Parameter& parameter) {
  return !parameter.is_cpp_only && parameter.role != op::Parameter::Role::result;
}

bool is_data(const op::Parameter& parameter) {
  return parameter.is_weight || parameter.role != op::Parameter::Role::value;
}

Texts argument_texts(const op::CallRef& call, const op::Parameter& parameter) {
  Texts texts = std::visit([](auto value) { return texts_of(value); }, call[parameter]);
  for (std::size_t i = 0; parameter.is_named && i < texts.size(); ++i) {
    texts[i] = fmt::format("{}={}", call.arrays_of(parameter)[i].name.base, texts[i]);
  }
  return texts;
}

void read_argument(const op::CallRef& call, const op::Parameter& parameter, string_view text) {
  const std::string flag = flag_of(parameter);
  const std::size_t equals = text.find('=');
  if (parameter.is_named && equals == string_view::npos) {
    throw bad_value(flag, text, "Write NAME=TYPE:SHAPE, such as a=bf16:4x128");
  }
  const string_view value = parameter.is_named ? text.substr(equals + 1) : text;
  std::visit([&](auto slot) { read_into(slot, flag, value); }, call[parameter]);
  if (!parameter.is_named) return;
  const std::span<op::Array> arrays = call.arrays_of(parameter);
  const string_view name = text.substr(0, equals);
  if (std::ranges::any_of(arrays, [&](const op::Array& array) { return array.name.base == name; })) {
    throw bad_value(flag, text, "Another array has that name. Give each its own");
  }
  arrays.back().name = name;
}

std::string help_of(const op::CallRef& defaults, const op::Parameter& parameter) {
  if (parameter.is_weight) return "A packed weight. It may go on with ,group=[ROWSx]SIZE ,zeros ,sparse and ,gated";
  const std::string each = parameter.is_list ? ". Repeat the flag for each array" : "";
  if (parameter.is_returned()) return "A result that the caller gives (optional)" + each;
  if (parameter.is_written()) return "An array that the call updates in place";
  if (is_data(parameter)) return (parameter.is_optional ? "An input (optional)" : "An input") + each;
  const Texts texts = argument_texts(defaults, parameter);
  return texts.empty() ? "(optional)" : texts[0].empty() ? "" : fmt::format("(default: {})", texts[0]);
}

/// Quotes a word unless a shell would take it as it is.
std::string shell_word(const std::string& word) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || string_view("_-+.,:=").find(c) < 7; };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  return fmt::format("'{}'", fmt::join(split(word, '\''), R"('\'')"));
}

/// These are the flags of all arguments that differ from their defaults.
Texts words_of(const Description& description) {
  const op::OwnedCall defaults(description.call.entry());
  Texts words;
  for (const op::Parameter& parameter : defaults.entry().parameters()) {
    const Texts texts = argument_texts(description.call, parameter);
    if (!has_flag(parameter) || (!parameter.is_weight && texts == argument_texts(defaults, parameter))) continue;
    for (const std::string& text : texts) {
      const bool is_switch = std::holds_alternative<bool*>(defaults[parameter]);
      words.push_back(flag_of(parameter) + (is_switch && text == "false" ? "=false" : ""));
      if (!is_switch) words.push_back(text);
    }
  }
  if (description.scales.type) words.insert(words.end(), {"--scale-type", name_of(*description.scales.type)});
  if (description.scales.late) words.emplace_back("--late-scales");
  return words;
}

/// Small samples favour empty arrays, and a call that passes on one of those has shown little.
op::OwnedCall first_nonempty_sample(const op::Operator& entry, op::SampleSize size) {
  for (std::uint64_t seed = 1;; ++seed) {
    op::OwnedCall call = op::OwnedCall::sample(entry, seed, size);
    bool is_empty = false;
    call.for_each_array(
        [&](const op::Parameter&, const op::Array& array) { is_empty |= has_no_elements(array.shape); });
    call.for_each_weight([&](const op::Parameter&, const op::WeightArgument& w) { is_empty |= w.info.n == 0; });
    if (!is_empty) return call;
  }
}

}  // namespace

std::vector<ParameterFlag> parameter_flags(const op::Operator& entry) {
  const op::OwnedCall defaults(entry);
  std::vector<ParameterFlag> flags;
  for (const op::Parameter& parameter : entry.parameters()) {
    if (!has_flag(parameter)) continue;
    const std::string form = std::visit([](auto value) { return form_of(value); }, defaults[parameter]);
    flags.push_back({parameter.name, flag_of(parameter), parameter.is_named ? "NAME=" + form : form,
                     help_of(defaults, parameter), parameter.is_list});
  }
  return flags;
}

Description describe_call(const CallOptions& options, op::SampleSize usual_size) {
  const op::Operator& entry = *options.entry;
  const auto data = std::ranges::find_if(entry.parameters(), [&](const op::Parameter& each) {
    return is_data(each) && options.typed.contains(each.name);
  });
  const bool is_sample = data == entry.parameters().end();
  if (!is_sample && (options.sample || options.sample_size)) {
    throw BadCall(fmt::format("{} is given, but a sample has its own arrays. Leave out one of them", flag_of(*data)));
  }
  const op::SampleSize size = options.sample_size.value_or(usual_size);
  op::OwnedCall call(entry);
  if (is_sample) {
    call = options.sample ? op::OwnedCall::sample(entry, *options.sample, size) : first_nonempty_sample(entry, size);
  }
  for (const op::Parameter& parameter : entry.parameters()) {
    if (const auto typed = options.typed.find(parameter.name); typed != options.typed.end()) {
      for (const std::string& text : typed->second) read_argument(call, parameter, text);
    } else if (!is_sample && has_flag(parameter) && is_data(parameter) && !parameter.is_optional &&
               !parameter.is_returned()) {
      throw BadCall(fmt::format("{} is missing. Give it, or no array at all for a sample. See kachel run {} --help",
                                flag_of(parameter), entry.name()));
    }
  }
  call.for_each_weight([&](const op::Parameter&, const op::WeightArgument& weight) {
    check_scale_type(options.scales, weight.info.format);
  });
  return {std::move(call), options.scales, options.constraints};
}

void report_call(Report& report, const Description& description) {
  const Texts words = words_of(description);
  std::string line(description.call.entry().name());
  report.set("/operator", line);
  report.set("/flags", words);
  for (const std::string& word : words) line += " " + shell_word(word);
  report.say("call", line);
  report.set("/outputs", Report::List());
  int count = 0;
  const ImaginedCall checked(description, sim_target(Arch::sm90));
  checked.call().for_each_array([&](const op::Parameter& parameter, const op::Array& array) {
    if (!parameter.is_written()) return;
    const std::string pointer = fmt::format("/outputs/{}", count++);
    report.say("output", fmt::format("{} is {}", array.name.text(), array_text(array)));
    report.set(pointer + "/name", array.name.text());
    report.set(pointer + "/type", name_of(array.type));
    report.set(pointer + "/shape", Report::Numbers(array.shape.begin(), array.shape.end()));
  });
}

}  // namespace kachel::detail::cli
