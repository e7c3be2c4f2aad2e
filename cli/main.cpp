// The command line of `nybble`. CLI11 is slow to compile, so only this file includes it.

#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <memory>

#include "commands.hpp"
#include "layers.hpp"
#include "nybble/error.hpp"

namespace nybble::cli {
namespace {

constexpr int kFailedCheck = 1;
constexpr int kBadInput = 2;

/// Set by the subcommand that was named.
using Action = std::function<bool()>;

template <class T>
T& attach(CLI::App& command, Action& action, bool (*run)(const T&)) {
  const auto arguments = std::make_shared<T>();
  command.callback([&action, run, arguments] { action = [=] { return run(*arguments); }; });
  command.add_flag("--json", arguments->json, "Print one JSON object");
  return *arguments;
}

/// An option whose text the library reads, and whose errors it words.
template <class Target, class Parse>
void add_parsed(CLI::App& command, const char* name, Target& target, Parse parse,
                const std::string& help) {
  const auto read = [&target, parse, name](const std::string& text) {
    try {
      target = parse(text);
    } catch (const Error& error) {
      throw CLI::ValidationError(name, error.what());
    }
  };
  command.add_option_function<std::string>(name, read, help);
}

template <class Enum>
CLI::Validator one_of(const std::map<std::string, Enum>& choices) {
  std::string names;
  for (const auto& choice : choices) names += (names.empty() ? "" : "|") + choice.first;
  const auto read = [=](std::string& text) -> std::string {
    const auto choice = choices.find(text);
    if (choice == choices.end()) return "found '" + text + "'; expected " + names;
    text = std::to_string(static_cast<int>(choice->second));
    return "";
  };
  return {read, names};
}

CLI::Validator precision_names() {
  return one_of<Precision>({{"exact", Precision::exact}, {"fast", Precision::fast}});
}

CLI::Validator dimension(std::int64_t least) {
  return CLI::Range(least, kMaxDimension).description("");
}

CLI::Validator finite() {
  const auto check = [](const std::string& text) -> std::string {
    if (std::isfinite(std::strtof(text.c_str(), nullptr))) return "";
    return "found '" + text + "'; expected a finite number";
  };
  return {check, ""};
}

void add_threads(CLI::App& command) {
  command.add_option_function<int>("--threads", set_num_threads, "CPU threads [one for each CPU]");
}

void add_run_options(CLI::App& command, RunArguments& arguments) {
  add_parsed(command, "--device", arguments.device, Device::parse,
             "cpu, cuda[:i] or xe[:i] [the first CUDA GPU, else the CPU]");
  add_threads(command);
  add_parsed(command, "--a", arguments.recipe.a, OperandType::parse,
             "Type of A: f32, f16, bf16, or a block-scaled format [f32 on the CPU, bf16 on a GPU]");
  add_parsed(command, "--d", arguments.recipe.d, OperandType::parse,
             "Type of D [that of A; bf16 if that is block-scaled]");
  command.add_flag("--batch-invariant", arguments.recipe.batch_invariant,
                   "Make a row's bits independent of M");
  command
      .add_option("--iterations", arguments.method.samples, "Most timing samples; 0 only checks")
      ->check(CLI::Range(0, 1'000'000).description(""));
  command
      .add_option("--rotate", arguments.method.rotation_mib,
                  "MiB of copies of the weight to rotate over; 0 leaves it in cache")
      ->check(CLI::Range(0, 1 << 20).description(""));
}

void add_epilogue_options(CLI::App& command, Recipe& recipe) {
  command.add_option("--alpha", recipe.alpha, "Factor of A * B^T")->check(finite());
  command.add_option("--beta", recipe.beta, "Factor of C")->check(finite());
  add_parsed(command, "--c", recipe.c, parse_dtype, "Type of C [that of D]");
  command.add_flag("--bias", recipe.bias, "Add a bias");
  command.add_option("--activation", recipe.activation, "Applied last")
      ->default_str("none")
      ->transform(one_of<Activation>({{"none", Activation::none},
                                      {"relu", Activation::relu},
                                      {"gelu", Activation::gelu},
                                      {"gelu_tanh", Activation::gelu_tanh},
                                      {"silu", Activation::silu},
                                      {"clamped_swiglu", Activation::clamped_swiglu}}));
  command.add_flag("--gated", recipe.gated, "Take B's rows as gate and up pairs; D is [M,N/2]");
  command.add_flag("--rms-norm", recipe.norm, "Apply an RMSNorm to A");
  command.add_option("--d-scale", recipe.d_scale, "Scales of a block-scaled D [its format's]")
      ->transform(one_of<Scale>({{"ue4m3", Scale::e4m3}, {"ue8m0", Scale::e8m0}}));
  command
      .add_option("--norm-constant,--norm_constant", recipe.norm_constant,
                  "Factor of a block-scaled D before it is rounded")
      ->check(finite());
  command.add_flag("--plain-scales", recipe.plain_scales, "Do not swizzle block scales");
}

void add_precision(CLI::App& command, Recipe& recipe) {
  command.add_option("--precision", recipe.precision, "fast may quantize A on the fly")
      ->default_str("exact")
      ->transform(precision_names());
}

void add_info(CLI::App& app, Action& action) {
  attach(*app.add_subcommand("info", "Show the devices, their kernels and what this build holds"),
         action, run_info);
}

void add_gemm(CLI::App& app, Action& action) {
  CLI::App& command = *app.add_subcommand("gemm", "Check and time one product, D = A * B^T");
  GemmArguments& arguments = attach(command, action, run_gemm);
  arguments.method.unfused = false;
  arguments.method.checked_products = std::int64_t{1} << 28;
  command.add_option(
      "--b", arguments.format,
      std::string("Format of B [that of a block-scaled A, or ") + kDefaultFormat + "]");
  command.add_option("--m", arguments.m, "Rows of A")->check(dimension(0));
  command.add_option("--n", arguments.n, "Rows of B")->check(dimension(1));
  command.add_option("--k", arguments.k, "Columns of both")->check(dimension(1));
  command
      .add_option("--groups", arguments.groups,
                  "Products in one call; sizes, alpha and beta are drawn for each, unless given")
      ->check(CLI::Range(1, 1 << 16).description(""));
  command.add_flag("--device-group", arguments.recipe.device_group,
                   "Give shapes and pointers in device memory");
  command.add_flag("--unpacked", arguments.recipe.unpacked_b,
                   "Give a block-scaled B as it is, without packing");
  command.add_flag("--quantize", arguments.quantize,
                   "Make B by quantizing Gaussian weights, not from random codes");
  add_precision(command, arguments.recipe);
  add_epilogue_options(command, arguments.recipe);
  add_run_options(command, arguments);
}

void add_check(CLI::App& app, Action& action) {
  CLI::App& command = *app.add_subcommand("check", "Check and time each layer of a checkpoint");
  CheckArguments& arguments = attach(command, action, run_check);
  arguments.method.unfused = false;
  arguments.method.peer = false;
  command.add_option("path", arguments.path, "A folder, a .safetensors or a .gguf file")
      ->required();
  command.add_option("--layer", arguments.layer, "Only layers whose names hold this");
  add_parsed(command, "--format", arguments.format, Format::parse,
             std::string("Quantize float layers to this [") + kDefaultFormat +
                 ", if no layer is quantized]");
  command.add_option("--expected", arguments.expected,
                     "A float32 .npy file that the decoded weights must equal");
  command.add_option("--m", arguments.m, "Rows of A")->check(dimension(1));
  add_precision(command, arguments.recipe);
  add_run_options(command, arguments);
}

void add_workloads(CLI::App& command, Workloads& workloads) {
  command.add_option("--formats,--b", workloads.formats, "Formats of B")->delimiter(',');
  command.add_option("--models", workloads.models, "These models' layers")
      ->delimiter(',')
      ->transform(CLI::IsMember(model_names(), CLI::ignore_case));
  command.add_option("--shapes", workloads.shapes, "Shapes of B, each NxK")->delimiter(',');
  command.add_option("--m", workloads.rows, "Rows of A")->delimiter(',')->check(dimension(1));
  command.add_option("--precision", workloads.precisions, "One or both")
      ->delimiter(',')
      ->default_str("exact")
      ->transform(precision_names());
}

void add_bench(CLI::App& app, Action& action) {
  CLI::App& command = *app.add_subcommand("bench", "Time many products beside peer and limit");
  BenchArguments& arguments = attach(command, action, run_bench);
  add_workloads(command, arguments.workloads);
  command.add_option("--milliseconds", arguments.method.milliseconds,
                     "Time for a point after which three samples are enough");
  command.add_flag("!--no-peer", arguments.method.peer, "Do not time cuBLAS");
  command.add_flag("!--no-unfused", arguments.method.unfused,
                   "Do not time with a small kernel between calls");
  add_epilogue_options(command, arguments.recipe);
  add_run_options(command, arguments);
}

void add_tune(CLI::App& app, Action& action) {
  CLI::App& command =
      *app.add_subcommand("tune", "Time kernels on this GPU, and keep the winners for later calls");
  TuneArguments& arguments = attach(command, action, run_tune);
  command.add_option("path", arguments.path, "A checkpoint whose layers to tune for");
  add_workloads(command, arguments.workloads);
  add_parsed(command, "--a", arguments.a, parse_dtype, "Type of A: f32, f16 or bf16 [bf16]");
  add_parsed(command, "--device", arguments.device, Device::parse, "cuda[:i] [the first]");
}

void add_quantize(CLI::App& app, Action& action) {
  CLI::App& command =
      *app.add_subcommand("quantize", "Write a float model as a compressed-tensors checkpoint");
  QuantizeArguments& arguments = attach(command, action, run_quantize);
  QuantizeOptions& options = arguments.options.quantize;
  command.add_option("source", arguments.source, "A Hugging Face folder or a .safetensors file")
      ->required();
  command.add_option("destination", arguments.destination, "A new or empty folder")->required();
  command.add_option("--format", arguments.format,
                     "An int format, nvfp4, mxfp4, mxfp6-e2m3, mxfp8, fp8 or fp8-block");
  add_parsed(command, "--scale-rule", options.scale_rule, parse_scale_rule,
             "standard, no-clipping or least-error [standard]");
  command.add_option("--global-scale", options.global_scale,
                     "For nvfp4, the factor that multiplies the block scales; the file's "
                     "weight_global_scale is its inverse [each layer's largest weight / 2688]");
  command
      .add_option("--keep-float", arguments.options.keep_float,
                  "Leave layers whose names contain any of these")
      ->delimiter(',')
      ->allow_extra_args(false);
  add_threads(command);
}

int report(std::string_view message, int status) {
  std::cerr << "nybble: " << printable(message) << '\n';
  return status;
}

int parse_and_run(int argc, char** argv) {
  CLI::App app("Low-bit matrix multiplication.", "nybble");
  app.set_version_flag("--version", [] { return "nybble " + build_info().version; });
  app.require_subcommand(0, 1);
  app.option_defaults()->always_capture_default();
  Action action;
  add_info(app, action);
  add_gemm(app, action);
  add_check(app, action);
  add_bench(app, action);
  add_tune(app, action);
  add_quantize(app, action);

  try {
    app.parse(argc, argv);
    if (action) return action() ? 0 : kFailedCheck;
    std::cerr << app.help();
    return kBadInput;
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::Error& error) {
    return report(error.what(), kBadInput);
  } catch (const Error& error) {
    return report(error.what(),
                  error.kind() == ErrorKind::device_failure ? kFailedCheck : kBadInput);
  } catch (const std::bad_alloc&) {
    return report("out of memory", kBadInput);
  }
}

int run(int argc, char** argv) {
  const int status = parse_and_run(argc, argv);
  return std::cout.flush() ? status : report("cannot write to standard output", kBadInput);
}

}  // namespace
}  // namespace nybble::cli

int main(int argc, char** argv) { return nybble::cli::run(argc, argv); }
