#include "checkpoint/config.hpp"

#include <algorithm>
#include <array>

#include "checkpoint/json.hpp"
#include "checkpoint/model_files.hpp"
#include "support/text.hpp"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxSchemes = 256;

Json read_if_present(const fs::path& wanted) {
  const fs::path path = in_any_case(wanted);
  std::error_code error;
  // A link whose target is gone counts as present: it must not pass for a model without a config.
  if (!fs::exists(fs::symlink_status(path, error))) return {};
  const os::Mapping file = os::map_file(path);
  return within(path.string(), [&] { return Json::parse(as_text(file.bytes)); });
}

/// The settings in config.json and those in a quantizer's own file. Either may be absent.
struct Settings {
  Json embedded;
  Json separate;

  Json operator[](std::string_view key) const { return embedded[key] | separate[key]; }
};

void copy_number(const Json& value, const std::string& name, NamedNumbers& numbers) {
  if (value) numbers[name] = value.number();
}

void add_scheme(QuantizationConfig& config, const Scheme& scheme) {
  const auto same = std::ranges::find_if(config.schemes, [&](const Scheme& other) {
    return other.numbers == scheme.numbers && other.symmetric == scheme.symmetric &&
           other.act_order == scheme.act_order;
  });
  if (same != config.schemes.end()) {
    same->targets.insert(scheme.targets.begin(), scheme.targets.end());
    return;
  }
  expect(config.schemes.size() < kMaxSchemes, "there are over ", kMaxSchemes, " different schemes");
  config.schemes.push_back(scheme);
}

std::string gptq_layout(const Json& settings) {
  if (settings["is_marlin_format"].boolean_or(false)) return "marlin";
  return to_lower((settings["checkpoint_format"] | settings["format"]).string_or(""));
}

/// GPTQModel and AutoRound subtract version 1's offset from whole words of zero points.
bool zeros_borrow(const Settings& settings) {
  const Json producers = settings["meta"]["quantizer"];
  const auto is_gptqmodel = [](const Json& name) {
    return to_lower(name.string()).starts_with("gptqmodel");
  };
  return settings["autoround_version"] ||
         (producers.is_string() ? is_gptqmodel(producers)
                                : std::ranges::any_of(producers.children(), is_gptqmodel));
}

void read_gptq(const Settings& settings, QuantizationConfig& config) {
  const std::string embedded = gptq_layout(settings.embedded);
  const std::string separate = gptq_layout(settings.separate);
  expect(embedded.empty() || separate.empty() || embedded == separate,
         "config.json gives the format as '", embedded, "', and the quantizer's own file as '",
         separate, "'");
  const std::string layout = embedded.empty() ? separate : embedded;
  if (layout == "gptq_v2") {
    config.method = layout;
  } else if (!layout.empty() && layout != "gptq") {
    config.unsupported =
        concat("GPTQ's '", layout, "' layout is not supported; expected gptq or gptq_v2");
  }
  const auto overridden = [&](Scheme scheme, const auto& by) {
    copy_number(by["bits"], "bits", scheme.numbers);
    copy_number(by["group_size"], "group_size", scheme.numbers);
    if (by["sym"]) scheme.numbers["sym"] = by["sym"].boolean_or(true) ? 1 : 0;
    scheme.act_order = (by["desc_act"] | settings["desc_act"]).boolean_or(false) &&
                       !(by["static_groups"] | settings["static_groups"]).boolean_or(false);
    return scheme;
  };
  const Scheme base = overridden({{{"zeros_borrow", zeros_borrow(settings) ? 1 : 0}}}, settings);
  add_scheme(config, base);
  for (const Json& entry : settings["dynamic"].children()) {
    if (!entry.key().starts_with("-:")) add_scheme(config, overridden(base, entry));
  }
}

void read_awq(const Settings& settings, QuantizationConfig& config) {
  const std::string layout = to_lower((settings["version"] | settings["format"]).string_or("gemm"));
  if (!layout.ends_with("gemm")) {
    config.unsupported = concat("AWQ's '", layout, "' layout is not supported; expected gemm");
  } else if (to_lower(settings["backend"].string_or("")) == "llm-awq") {
    config.unsupported = "the layout of llm-awq is not supported; expected AutoAWQ's gemm";
  }
  Scheme scheme{.symmetric = !settings["zero_point"].boolean_or(true)};
  copy_number(settings["bits"] | settings["w_bit"], "bits", scheme.numbers);
  copy_number(settings["group_size"] | settings["q_group_size"], "group_size", scheme.numbers);
  add_scheme(config, scheme);
}

void copy_block(const Json& block, NamedNumbers& numbers) {
  if (!block) return;
  std::vector<std::int64_t> sides;
  if (block.is_string()) {  // "128x128"
    const std::string text = block.string();
    const std::size_t cross = text.find('x');
    sides = {parse_int(text.substr(0, cross)).value_or(0),
             parse_int(text.substr(cross + 1)).value_or(0)};
  } else {
    sides = block.integers();
  }
  expect(sides.size() == 2, "'", block.key(), "' has ", sides.size(),
         " entries; expected rows and columns");
  numbers["block_rows"] = static_cast<double>(sides[0]);
  numbers["block_cols"] = static_cast<double>(sides[1]);
}

/// "weight" and "static" only change the order of rounding, and leave the groups consecutive.
bool reorders_groups(const Json& actorder) {
  if (!actorder.is_string()) return actorder.boolean_or(false);
  const std::string kind = to_lower(actorder.string());
  return kind == "group" || kind == "dynamic";
}

void read_compressed_tensors(const Settings& settings, QuantizationConfig& config) {
  for (const Json& group : settings["config_groups"].children()) {
    const Json weights = group["weights"];
    if (!weights) continue;
    const std::string type = to_lower(weights["type"].string_or("int"));
    if (type != "int" && type != "float") {
      config.unsupported = concat("compressed-tensors' '", type, "' weights are not supported");
    }
    Scheme scheme{
        {{"bits", 8}}, weights["symmetric"].boolean_or(true), reorders_groups(weights["actorder"])};
    const std::string strategy = to_lower(weights["strategy"].string_or(""));
    if (strategy == "channel" || strategy == "tensor") scheme.numbers["group_size"] = -1;
    copy_number(weights["num_bits"], "bits", scheme.numbers);
    copy_number(weights["group_size"], "group_size", scheme.numbers);
    copy_block(weights["block_structure"], scheme.numbers);
    for (const Json& target : group["targets"].children()) scheme.targets.insert(target.string());
    add_scheme(config, scheme);
  }
  for (const Json& group : settings["transform_config"]["config_groups"].children()) {
    for (const Json& use : group["apply"].children()) {
      const std::string location = use["location"].string();
      if (location == "input" || location == "output") {
        config.unsupported =
            "the model rotates its activations at run time, which is not supported";
      }
    }
  }
}

void read_method(const Settings& settings, std::string_view implied, QuantizationConfig& config) {
  config.method = to_lower(settings["quant_method"].string_or(implied));
  if (config.method.empty() && settings["load_in_4bit"]) config.method = "bitsandbytes";
  if (config.method.starts_with("modelopt") || settings["quant_algo"]) config.method = "modelopt";

  constexpr std::array<std::string_view, 6> kToldByTensors = {
      "", "bitsandbytes", "modelopt", "mxfp4", "mxfp8", "fbgemm_fp8"};
  if (config.method == "gptq") {
    read_gptq(settings, config);
  } else if (config.method == "awq") {
    read_awq(settings, config);
  } else if (config.method == "compressed-tensors") {
    read_compressed_tensors(settings, config);
  } else if (config.method == "fp8") {
    copy_block(settings["weight_block_size"], config.schemes.emplace_back().numbers);
  } else if (std::ranges::count(kToldByTensors, config.method) == 0) {
    config.unsupported = concat("the quantization method '", config.method, "' is not supported");
  }
}

}  // namespace

QuantizationConfig QuantizationConfig::read(const fs::path& folder) {
  struct OwnFile {
    std::string_view name;
    std::string_view method;
  };
  constexpr std::array<OwnFile, 4> kOwnFiles = {{{"quantize_config.json", "gptq"},
                                                 {"quant_config.json", "awq"},
                                                 {"hf_quant_config.json", "modelopt"},
                                                 {"quantization_config.json", ""}}};
  const Json model = read_if_present(folder / "config.json");
  std::string place = (folder / "config.json").string();
  Settings settings;
  std::string_view implied;
  for (const auto& [name, method] : kOwnFiles) {
    settings.separate = read_if_present(folder / name);
    if (!settings.separate) continue;
    place = model ? concat(place, " or ", name) : (folder / name).string();
    implied = method;
    break;
  }
  return within(place, [&] {
    QuantizationConfig config;
    config.model_type = model["model_type"].string_or("");
    settings.embedded = model["quantization_config"] | model["text_config"]["quantization_config"] |
                        model["compression_config"];
    read_method(settings, implied, config);
    return config;
  });
}

}  // namespace nybble
