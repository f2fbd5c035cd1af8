#include "cli/ck_flags.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "cli/values.hpp"

namespace kachel::detail::cli {
namespace {

using Text = std::string_view;

template <std::int64_t ProblemOptions::* Size>
void set_size(GemmOptions& options, Text flag, Text text) {
  options.problem.*Size = parse_size(flag, text);
}

template <StrideOption ProblemOptions::* Stride>
void set_stride(GemmOptions& options, Text flag, Text text) {
  options.problem.*Stride = parse_stride(flag, text);
}

template <int Operand>
void set_layout(GemmOptions& options, Text flag, Text text) {
  if (text != "R" && text != "C") throw bad_value(flag, text, "Use R for row-major or C for column-major");
  if (options.problem.preshuffle && (text == "C") != (Operand == 1)) {
    throw bad_value(flag, text, "With --preshuffle, A and C must be R, and B must be C");
  }
  options.problem.layout[Operand] = text == "R" ? 'r' : 'c';
}

void set_precision(GemmOptions& options, Text flag, Text text) {
  constexpr std::array kTypes{Type::fp16, Type::bf16, Type::fp8, Type::bf8, Type::int8, Type::fp32};
  if (text == "pk_int4_t") {
    throw bad_value(flag, text, "Here int4 is a packed weight with scales: use -prec=fp16 --b int4 --preshuffle");
  }
  options.problem.a = parse_choice(flag, text, kTypes);
  if (options.problem.preshuffle && options.problem.a == Type::fp32) {
    throw bad_value(flag, text, "With --preshuffle, use a type of 16 or 8 bits");
  }
}

/// The flag has the name of the Config's field.
void pin(ProblemOptions& problem, Text flag, std::int64_t value) {
  problem.constraints += fmt::format(",{}={}", flag.substr(1), value);
  problem.ck_constraints += fmt::format("{}{}={}", problem.ck_constraints.empty() ? "" : " ", flag, value);
}

void set_split_k(GemmOptions& options, Text flag, Text text) {
  pin(options.problem, flag, parse_integer(flag, text, 1, kLargestSize, "Give the number of parts of K: 1 or more"));
}

void set_persistent(GemmOptions& options, Text flag, Text text) {
  pin(options.problem, flag, parse_integer(flag, text, 0, 1, "Give 0 or 1"));
}

/// The example's 1 and 2 say where its reference runs. Here there is only one.
void set_verify(GemmOptions& options, Text flag, Text text) {
  options.verify = parse_integer(flag, text, 0, 2, "Give 0 for no verification, or 1 or 2 to verify") != 0;
}

/// Each timed replay holds an event of the driver, so their number has a limit.
template <int Replays::* Count, int Fewest>
void set_replays(GemmOptions& options, Text flag, Text text) {
  constexpr int kMost = 100'000;
  const std::string fix = fmt::format("Give a whole number from {} to {}", Fewest, kMost);
  options.replays.*Count = static_cast<int>(parse_integer(flag, text, Fewest, kMost, fix));
}

struct Flag {
  Text name;
  Text fallback;     ///< It is the example's default, or empty where the planner chooses instead.
  const char* twin;  ///< It is Kachel's own flag for the same thing, or null.
  void (*set)(GemmOptions&, Text flag, Text text);
};

constexpr std::array kFlags{
    Flag{"-m", "3840", "-m", set_size<&ProblemOptions::m>},
    Flag{"-n", "4096", "-n", set_size<&ProblemOptions::n>},
    Flag{"-k", "2048", "-k", set_size<&ProblemOptions::k>},
    Flag{"-a_layout", "R", "--layout", set_layout<0>},
    Flag{"-b_layout", "C", "--layout", set_layout<1>},
    Flag{"-c_layout", "R", "--layout", set_layout<2>},
    Flag{"-stride_a", "0", "--stride-a", set_stride<&ProblemOptions::stride_a>},
    Flag{"-stride_b", "0", "--stride-b", set_stride<&ProblemOptions::stride_b>},
    Flag{"-stride_c", "0", "--stride-c", set_stride<&ProblemOptions::stride_c>},
    Flag{"-prec", "fp16", "--a", set_precision},
    Flag{"-split_k", "", nullptr, set_split_k},
    Flag{"-persistent", "", nullptr, set_persistent},
    Flag{"-v", "2", "--verify", set_verify},
    Flag{"-warmup", "50", nullptr, set_replays<&Replays::warm_up, 0>},
    Flag{"-repeat", "100", nullptr, set_replays<&Replays::timed, 1>},
};

bool is_known(Text name) { return std::ranges::find(kFlags, name, &Flag::name) != kFlags.end(); }

std::string all_names() {
  std::string names;
  for (const Flag& flag : kFlags) names += fmt::format("{}{}", names.empty() ? "" : " ", flag.name);
  return names;
}

/// A known name that lacks its "=" counts too, unless Kachel has a flag of that name.
bool looks_like_ck(Text word) {
  if (word.size() < 2 || word[0] != '-' || std::isalpha(static_cast<unsigned char>(word[1])) == 0) return false;
  return word.find('=') != Text::npos || (is_known(word) && word != "-m" && word != "-n" && word != "-k");
}

}  // namespace

CkFlags::CkFlags(std::span<const char* const> words) {
  const bool is_gemm = words.size() > 1 && Text(words[1]) == "gemm";
  for (const char* word : words) {
    if (is_gemm && looks_like_ck(word)) {
      take(word);
    } else {
      other_words_.push_back(word);
    }
  }
}

void CkFlags::take(std::string_view word) {
  const std::size_t equals = word.find('=');
  if (equals == Text::npos) throw BadCall(fmt::format("{0} has no value. Write {0}=VALUE, with no space", word));
  const Text name = word.substr(0, equals);
  if (!is_known(name)) {
    throw BadCall(fmt::format("{} is not a flag here. Of CK Tile's flags, use {}", name, all_names()));
  }
  if (!typed_.emplace(name, word.substr(equals + 1)).second) {
    throw BadCall(fmt::format("{} is given twice. Keep one", name));
  }
}

std::string CkFlags::help() {
  return "The flags of CK Tile's GEMM example work too, each as -name=value:\n  " + all_names();
}

void CkFlags::apply_to(GemmOptions& options, const std::function<bool(const char*)>& was_given) const {
  if (empty()) return;
  for (const Flag& flag : kFlags) {
    const bool has_twin = flag.twin != nullptr && was_given(flag.twin);
    if (const auto typed = typed_.find(flag.name); typed != typed_.end()) {
      if (has_twin) {
        throw BadCall(fmt::format("{}={} and {} set the same thing. Keep one", flag.name, typed->second, flag.twin));
      }
      flag.set(options, flag.name, typed->second);
    } else if (!has_twin && !flag.fallback.empty()) {
      flag.set(options, flag.name, flag.fallback);
    }
  }
}

}  // namespace kachel::detail::cli
