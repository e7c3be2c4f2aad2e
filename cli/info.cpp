#include <iostream>

#include "commands.hpp"
#include "nybble/error.hpp"

namespace nybble::cli {
namespace {

/// The kernels chosen for the default format on a typical layer.
std::vector<Record> typical_choices(Device device) {
  const MatrixSpec spec = weight_spec(kDefaultFormat, 4096, 4096);
  const Buffer memory(device, packed_size(spec, device));
  const PackedMatrix b(spec, device, {static_cast<const std::byte*>(memory.data()), memory.size()});
  const DType dtype = default_dtype(device);
  std::vector<Record> choices;
  for (const Precision precision : {Precision::exact, Precision::fast}) {
    for (const std::int64_t m : {1, 32, 1024}) {
      const Problem problem = {{nullptr, dtype, m, b.cols()}, &b, {nullptr, dtype, m, b.rows()}};
      choices.push_back({{"device", device.name()},
                         {"a", std::string(name_of(dtype))},
                         {"b", spec.format.name()},
                         {"precision", name_of(precision)},
                         {"m", m},
                         {"n", b.rows()},
                         {"k", b.cols()},
                         {"kernel", kernel_name(problem, {.precision = precision})}});
    }
  }
  return choices;
}

/// Why there is no Xe device, or nothing if there is one.
Value xe_absence() {
  try {
    device_info({DeviceKind::xe});
    return {};
  } catch (const Error& error) {
    return std::string(error.what());
  }
}

}  // namespace

bool run_info(const Arguments& arguments) {
  const bool json = arguments.json;
  const BuildInfo build = build_info();
  const Record summary = {{"version", build.version},
                          {"cpu_paths", build.cpu_paths},
                          {"cuda_architectures", build.cuda_architectures},
                          {"tuned_gpu_kernels", build.tuned_gpu_kernels},
                          {"xe_architectures", build.xe_architectures},
                          {"xe_precompiled", build.xe_precompiled},
                          {"tuned_xe_kernels", build.tuned_xe_kernels},
                          {"no_xe_device", xe_absence()},
                          {"best_device", best_device().name()}};
  const Table choice_table({{"a", "  A", Style::number, 6},
                            {"b", "B", Style::text, 9},
                            {"precision", "precision"},
                            {"m", "M", Style::number, 4},
                            {"n", "N", Style::number, 4},
                            {"k", "K", Style::number, 4},
                            {"kernel", "kernel"}});
  if (!json) {
    print_labelled("nybble", build.version);
    print_labelled("CPU paths", text_of(summary, "cpu_paths"));
    print_labelled("CUDA code", text_of(summary, "cuda_architectures"));
    print_labelled("tuned CUDA", text_of(summary, "tuned_gpu_kernels"));
    print_labelled("Xe code", text_of(summary, "xe_architectures") +
                                  " (precompiled: " + text_of(summary, "xe_precompiled") + ")");
    print_labelled("tuned Xe", text_of(summary, "tuned_xe_kernels"));
    if (has_value(summary, "no_xe_device")) print_labelled("Xe", text_of(summary, "no_xe_device"));
    print_labelled("best device", text_of(summary, "best_device"));
  }

  std::vector<Record> present;
  std::vector<Record> kernels;
  for (const Device device : devices()) {
    const DeviceInfo info = device_info(device);
    present.push_back({{"device", device.name()},
                       {"model", info.model},
                       {"path", info.path},
                       {"cores", info.cores}});
    if (!json) {
      std::cout << '\n' << describe_device(device) << '\n';
      choice_table.print_headings();
    }
    for (const Record& choice : typical_choices(device)) {
      kernels.push_back(choice);
      if (!json) choice_table.print_row(choice);
    }
  }
  if (json) print_json(summary, {{"devices", present}, {"kernels", kernels}});
  return true;
}

}  // namespace nybble::cli
