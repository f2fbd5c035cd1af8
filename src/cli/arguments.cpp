#include "cli/arguments.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <string_view>

#include "cli/call_flags.hpp"
#include "cli/ck_flags.hpp"
#include "cli/commands.hpp"
#include "cli/layout.hpp"
#include "cli/values.hpp"
#include "ops/table.hpp"

namespace kachel::detail::cli {
namespace {

constexpr const char* kOverview = R"(Examples:
  kachel run softmax --x bf16:64x4096
  kachel compile rms_norm --x bf16:64x4096 --arch sm_90a
  kachel tune grouped_linear --x bf16:512x4096 --w int4:8x2048x4096 --offsets int32:8
  kachel gemm -m 5 -n 200 -k 392 --a bf16 --b int4 --preshuffle --verify
  kachel gemm -m 70 -n 90 -k 200 --a fp8 --layout crr --verify
  kachel compile -m 16 -n 4096 -k 4096 --b int4 --preshuffle --arch sm_90a -o gemm.cubin
  kachel compile -m 4096 -n 4096 -k 4096 --arch gfx950 -o gemm.hsaco --json
  kachel tune -m 1-64,256 -n 6144,4096 -k 4096,14336 --b int4 --preshuffle

kachel SUBCOMMAND --help lists a subcommand's flags.
Exit 0: done. Exit 1: a wrong result or a fault. Exit 2: a bad call, or a missing GPU or compiler.)";

constexpr const char* kWithAnOperator =
    R"(With an operator's name right after the subcommand, it takes that operator's flags instead.
kachel run lists the operators.)";

constexpr const char* kArrayHelp =
    R"(An array is TYPE:SHAPE, such as bf16:4x128, and may go on with strides in elements: bf16:4x128:1x4.
Its values are seeded random ones. Without any array or weight, the call is a seeded sample.)";

constexpr std::array kLayouts{"rcr", "rrr", "crr", "ccr", "rcc", "rrc", "crc", "ccc"};
constexpr std::array kTypesOfA{Type::bf16, Type::fp16, Type::fp32, Type::int8, Type::fp8, Type::bf8};
constexpr std::array kTypesOfB{"bf16", "fp16", "fp32", "int8", "fp8", "bf8", "int4", "mxfp4", "nvfp4"};
constexpr std::array kTypesOfC{Type::bf16, Type::fp16, Type::fp32, Type::int32};
constexpr std::array kTypesOfScales{Type::bf16, Type::fp16, Type::fp32};
constexpr std::array kActivations{Activation::none, Activation::relu,   Activation::gelu,       Activation::gelu_tanh,
                                  Activation::silu, Activation::swiglu, Activation::geglu_tanh, Activation::swiglu_oai};

/// `read` takes the flag and its text, and returns the value or throws BadCall.
template <class Value, class Read>
CLI::Option* add_value(CLI::App& command, const char* flag, Value& value, Read read, const char* help) {
  const auto store = [flag, &value, read](const std::string& text) { value = read(flag, text); };
  return command.add_option_function<std::string>(flag, store, help);
}

template <class Value, class Choices>
void add_choice(CLI::App& command, const char* flag, Value& value, const Choices& choices, const char* help) {
  const auto read = [&choices](std::string_view name, std::string_view text) {
    return parse_choice(name, text, choices);
  };
  add_value(command, flag, value, read, help)->type_name(names_of(choices));
}

void add_size(CLI::App& command, const char* flag, std::int64_t& size, const char* help) {
  add_value(command, flag, size, parse_size, help)->type_name("SIZE")->required();
}

void add_type_of_b(CLI::App& command, ProblemOptions& problem) {
  const auto read = [&problem](std::string_view flag, std::string_view text) {
    const std::string_view name = parse_choice(flag, text, kTypesOfB);
    for (const FormatTraits& format : all_formats()) {
      if (name != format.name) continue;
      if (format.codes == Type::fp4) problem.fp4_format = format.format;
      return format.codes;
    }
    return Type::fp32;
  };
  add_value(command, "--b", problem.b, read, "B's type or format (default: as --a)")->type_name(names_of(kTypesOfB));
}

void add_sizes(CLI::App& command, ProblemOptions& problem) {
  add_size(command, "-m", problem.m, "Rows of A and C: the tokens");
  add_size(command, "-n", problem.n, "Columns of B and C: the weight's outputs");
  add_size(command, "-k", problem.k, "Columns of A and rows of B: the weight's inputs");
}

void add_operands(CLI::App& command, ProblemOptions& problem) {
  add_choice(command, "--a", problem.a, kTypesOfA, "A's type (default: bf16)");
  add_type_of_b(command, problem);
  add_choice(command, "--c", problem.c, kTypesOfC,
             "C's type (default: the wider input's; for 8 bits fp16 or int32, or bf16 with --preshuffle)");
  add_choice(command, "--layout", problem.layout, kLayouts, "A, B and C as row- or column-major (default: rcr)");
  constexpr const char* kStrideHelp = "The leading dimension in elements (default: 0, which is packed)";
  add_value(command, "--stride-a", problem.stride_a, parse_stride, kStrideHelp)->type_name("SIZE");
  add_value(command, "--stride-b", problem.stride_b, parse_stride, kStrideHelp)->type_name("SIZE");
  add_value(command, "--stride-c", problem.stride_c, parse_stride, kStrideHelp)->type_name("SIZE");
  add_value(command, "--batch", problem.batch, parse_size, "Products, each with its own A, B and C (default: 1)")
      ->type_name("SIZE");
}

void add_scales(CLI::App& command, ScaleTraits& scales) {
  add_choice(command, "--scale-type", scales.type, kTypesOfScales,
             "Of a packed weight's scales, as a checkpoint has them (default: bf16, or fp32 for whole rows)");
  command.add_flag("--late-scales", scales.late, "Treat those scales as too large or small for the activations");
}

void add_constraints(CLI::App& command, std::string& constraints) {
  command.add_option("--set", constraints, "Pin fields of the plan, in the form in which it is printed")
      ->type_name("FIELD=VALUE,...")
      ->join(',');
}

void add_packing(CLI::App& command, ProblemOptions& problem) {
  command.add_flag("--preshuffle", problem.preshuffle, "Pack B as a weight and run linear, not matmul");
  add_value(command, "--group-size", problem.group, parse_group,
            "Values of a packed B that share a scale: a multiple of 16, -1 for a row, or a block such as 128x128")
      ->type_name("[ROWSx]SIZE");
  add_value(command, "--a-group-size", problem.a_group_size, parse_a_group_size,
            "Values of an 8-bit A that share a scale: a multiple of 32, or -1 for a row (the default)")
      ->type_name("SIZE");
  add_scales(command, problem.scales);
  command.add_flag("--zeros", problem.zeros, "Give each group of an int4 B a zero point");
  command.add_flag("--sparse", problem.sparse, "Prune a packed B to 2:4, and pack it as sparse");
}

void add_arithmetic(CLI::App& command, ProblemOptions& problem) {
  add_value(command, "--alpha", problem.alpha, parse_factor, "The product's factor (default: 1)")->type_name("NUMBER");
  add_value(command, "--beta", problem.beta, parse_factor, "The old C's factor (default: 0)")->type_name("NUMBER");
  command.add_flag("--bias", problem.bias, "Add a bias of N values");
  add_choice(command, "--activation", problem.activation, kActivations,
             "Applied last. A gate, such as swiglu, packs B as gated (default: none)");
  command.add_flag("--fast-math", problem.fast_math, "Allow tf32 for fp32, and the tensor cores' short sums for fp8");
}

/// Adds all of the problem's flags but the sizes.
void add_problem(CLI::App& command, ProblemOptions& problem) {
  add_operands(command, problem);
  add_packing(command, problem);
  add_arithmetic(command, problem);
  add_constraints(command, problem.constraints);
}

Type usual_result_type(const ProblemOptions& problem) {
  if (!is_narrow(problem.a)) return problem.a;
  if (is_half(problem.b)) return problem.b;
  // Python has this default too, and its calls should find what tune has stored.
  if (problem.preshuffle) return Type::bf16;
  return problem.a == Type::int8 ? Type::int32 : Type::fp16;
}

void let_types_follow_a(const CLI::App& command, ProblemOptions& problem) {
  if (command.count("--b") == 0) problem.b = problem.a;
  if (command.count("--c") == 0) problem.c = usual_result_type(problem);
}

void add_json(CLI::App& command) {
  command.add_flag("--json")->description("Print one JSON object instead of text")->disable_flag_override();
}

void add_run_flags(CLI::App& command, RunOptions& options) {
  command.add_option(
      "--target", options.target,
      "auto (the default), cuda[:N], hip[:N], sim:sm90, sim:sm80, sim:gfx942, sim:gfx950 or sim:gfx1201");
  command.add_flag("--verify,!--no-verify", options.verify,
                   fmt::format("Compare with an fp64 reference, and exit 1 if the result is wrong (default: {})",
                               options.verify ? "on" : "off"));
  command.add_flag("--check", options.check,
                   "On the simulator: look for races, exit 1 on a finding, and count bank conflicts and sectors");
}

void add_compile_flags(CLI::App& command, CompileOptions& options, const char* output_help) {
  command.add_option("--arch", options.arch, "The GPU: gfx942, gfx950, gfx1201, or one such as sm_80, sm_89 or sm_90a")
      ->required();
  const auto store_output = [&options](const std::string& path) { options.output = path; };
  command.add_option_function<std::string>("-o,--output", store_output, output_help)->type_name("FILE");
}

void add_search_flags(CLI::App& command, SearchFlags& flags) {
  command.add_option("--target", flags.target, "auto (the default), cuda[:N] or hip[:N]");
  const auto parse_count = [](std::string_view flag, std::string_view text) {
    return parse_integer(flag, text, 1, kLargestSize, "Give a whole number, 1 or more");
  };
  add_value(command, "--kernels", flags.kernels, parse_count, "How many to try for each problem (default: 24)")
      ->type_name("COUNT");
}

void add_parameter(CLI::App& command, const ParameterFlag& flag, CallOptions& call) {
  const auto keep = [&call, name = flag.parameter](const std::string& text) { call.typed[name].push_back(text); };
  if (flag.form.empty()) {
    const auto keep_switch = [keep](std::int64_t count) { keep(count > 0 ? "true" : "false"); };
    command.add_flag_function(flag.name, keep_switch, flag.help)->group("Arguments");
    return;
  }
  CLI::Option* option = command.add_option(flag.name)->description(flag.help)->type_name(flag.form)->each(keep);
  option->group("Arguments")
      ->multi_option_policy(flag.repeats ? CLI::MultiOptionPolicy::TakeAll : CLI::MultiOptionPolicy::Throw);
}

void add_call(CLI::App& command, CallOptions& call) {
  for (const ParameterFlag& flag : parameter_flags(*call.entry)) add_parameter(command, flag, call);
  if (std::ranges::any_of(call.entry->parameters(), &op::Parameter::is_weight)) add_scales(command, call.scales);
  add_value(command, "--sample", call.sample, parse_size, "The sample's seed (default: the first with no empty array)")
      ->type_name("SEED");
  const auto parse_sample_size = [](std::string_view flag, std::string_view text) {
    const std::string_view size = parse_choice(flag, text, std::array{"small", "large"});
    return size == "small" ? op::SampleSize::small : op::SampleSize::large;
  };
  add_value(command, "--sample-size", call.sample_size, parse_sample_size, "(default: large, except on the simulator)")
      ->type_name("small|large");
  add_constraints(command, call.constraints);
  command.footer(kArrayHelp);
}

CLI::App* add_gemm(CLI::App& app, GemmOptions& options, const CkFlags& ck_flags) {
  CLI::App* command = app.add_subcommand("gemm", "Run C = A * B on random data; check it, and time it on a GPU");
  add_sizes(*command, options.problem);
  add_problem(*command, options.problem);
  add_run_flags(*command, options);
  command->footer(CkFlags::help());
  for (const char* size : {"-m", "-n", "-k"}) command->get_option(size)->required(ck_flags.empty());
  command->callback([command, &options, &ck_flags] {
    ck_flags.apply_to(options, [command](const char* flag) { return command->count(flag) > 0; });
    let_types_follow_a(*command, options.problem);
  });
  return command;
}

CLI::App* add_compile(CLI::App& app, ProblemOptions& problem, CompileOptions& options) {
  CLI::App* command = app.add_subcommand("compile", "Compile an operator's or a GEMM's kernels. Needs no GPU");
  add_sizes(*command, problem);
  add_problem(*command, problem);
  add_compile_flags(*command, options, "Write the cubin or code object here");
  command->footer(kWithAnOperator);
  command->callback([command, &problem, &options] {
    let_types_follow_a(*command, problem);
    options.for_loader = command->count("--json") > 0;
  });
  return command;
}

CLI::App* add_tune(CLI::App& app, TuneOptions& options) {
  CLI::App* command = app.add_subcommand("tune", "Time many kernels on a GPU, and store the fastest for later calls");
  add_value(*command, "-m", options.m, parse_ranges,
            "The numbers of tokens. With --preshuffle also ranges, such as 1-64")
      ->type_name("SIZE,...")
      ->required();
  add_value(*command, "-n", options.n, parse_sizes, "Each layer's outputs, or one size for all")
      ->type_name("SIZE,...")
      ->required();
  add_value(*command, "-k", options.k, parse_sizes, "Each layer's inputs, or one size for all")
      ->type_name("SIZE,...")
      ->required();
  add_problem(*command, options.problem);
  add_search_flags(*command, options.search);
  command->footer(kWithAnOperator);
  command->callback([command, &options] { let_types_follow_a(*command, options.problem); });
  return command;
}

CLI::App* add_layout(CLI::App& app, LayoutOptions& options) {
  CLI::App* command = app.add_subcommand("layout", "Draw a distribution, a shared-memory layout or a packed order");
  command->add_option("expression", options.expression, "A distribution or a layout");
  command->add_option("--packed", options.packed, "Draw the order of this format's codes instead")->type_name("FORMAT");
  command->add_flag("--unit", options.unit, "Draw the distribution as a PackedView stores it");
  command->add_option("--type", options.type,
                      "Of a layout's or a unit's elements (default: the expression's, or bf16)");
  command->add_option("--title", options.title, "The picture's heading (default: the expression)");
  command->add_option("--svg", options.svg, "Write the picture here as SVG, instead of printing it")->type_name("FILE");
  command->footer(kLayoutHelp);
  return command;
}

CLI::App* add_cache(CLI::App& app, CacheOptions& options) {
  CLI::App* command = app.add_subcommand("cache", "Show the cache of compiled kernels and tuned choices, or clear it");
  command->add_flag("--clear", options.clear, "Remove the compiled kernels, and no other file");
  command->add_flag("--clear-tuned", options.clear_tuned, "Remove the choices that kachel tune has stored");
  return command;
}

/// Prints what --help or --version asks for, and then returns false.
bool parse(CLI::App& app, std::span<const char* const> words) {
  try {
    app.parse(static_cast<int>(words.size()), words.data());
    return true;
  } catch (const CLI::Success& request) {
    app.exit(request);
    return false;
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    const std::string name = chosen.empty() ? "" : chosen.front()->get_name() + " ";
    throw BadCall(fmt::format("{}. See {} {}--help", error.what(), app.get_name(), name));
  }
}

/// Each operator has flags of its own, so only the named one gets a parser.
std::function<Report()> parse_operator_command(std::string_view verb, std::span<const char* const> from_operator) {
  CallOptions call{&op::find_operator(from_operator[0])};
  RunOptions run{.verify = true};
  CompileOptions compile;
  SearchFlags search;
  CLI::App app("", fmt::format("kachel {} {}", verb, call.entry->name()));
  add_call(app, call);
  if (verb == "run") add_run_flags(app, run);
  if (verb == "compile") add_compile_flags(app, compile, "Write the kernel to this file, or each one into this folder");
  if (verb == "tune") add_search_flags(app, search);
  add_json(app);
  if (!parse(app, from_operator)) return {};
  if (verb == "run") return [call, run] { return run_operator(call, run); };
  if (verb == "compile") return [call, compile] { return compile_operator(call, compile); };
  return [call, search] { return tune_operator(call, search); };
}

bool names_an_operator(std::span<const char* const> words) {
  if (words.size() < 3 || words[2][0] == '-') return false;
  const std::string_view verb = words[1];
  return verb == "run" || verb == "compile" || verb == "tune";
}

}  // namespace

std::function<Report()> parse_arguments(std::span<const char* const> words) {
  if (names_an_operator(words)) return parse_operator_command(words[1], words.subspan(2));
  const CkFlags ck_flags(words);
  GemmOptions gemm;
  ProblemOptions problem;
  CompileOptions compile;
  TuneOptions tune;
  LayoutOptions layout;
  CacheOptions cache;
  CLI::App app("Runs, checks, compiles and tunes Kachel's operators, on a GPU or on the CPU simulator.", "kachel");
  app.set_version_flag("--version", "kachel " KACHEL_VERSION);
  app.require_subcommand(0, 1);  // With a minimum, CLI11 would not name a misspelt subcommand.
  CLI::App* run_command = app.add_subcommand("run", "Run an operator on random data; verify it, and time it on a GPU");
  run_command->footer(kWithAnOperator);
  CLI::App* gemm_command = add_gemm(app, gemm, ck_flags);
  CLI::App* compile_command = add_compile(app, problem, compile);
  CLI::App* tune_command = add_tune(app, tune);
  CLI::App* layout_command = add_layout(app, layout);
  CLI::App* cache_command = add_cache(app, cache);
  CLI::App* info_command = app.add_subcommand("info", "Show the GPUs and compilers found, and how to get the others");
  for (CLI::App* command : app.get_subcommands([](CLI::App*) { return true; })) add_json(*command);
  app.footer(kOverview);  // It is set last, or the subcommands would inherit it.

  if (!parse(app, ck_flags.other_words())) return {};
  if (run_command->parsed()) return list_operators;
  if (gemm_command->parsed()) return [gemm] { return run_gemm(gemm); };
  if (compile_command->parsed()) return [problem, compile] { return compile_gemm(problem, compile); };
  if (tune_command->parsed()) return [tune] { return tune_gemm(tune); };
  if (layout_command->parsed()) return [layout] { return run_layout(layout); };
  if (cache_command->parsed()) return [cache] { return run_cache(cache); };
  if (info_command->parsed()) return run_info;
  throw BadCall("name a subcommand: run, gemm, compile, tune, layout, cache or info. See kachel --help");
}

bool asks_for_json(std::span<const char* const> words) {
  return std::ranges::any_of(words, [](std::string_view word) { return word == "--json" || word == "--json=true"; });
}

}  // namespace kachel::detail::cli
