#include "checkpoint/sample_files.hpp"

#include <fstream>
#include <random>

namespace nybble::test {
namespace {

struct TypeFacts {
  int bytes;
  int cols = 1;
  std::uint32_t ggml_id = 999;
};

const std::map<std::string, TypeFacts> kTypes = {
    {"F32", {4, 1, 0}},       {"F16", {2, 1, 1}},
    {"BF16", {2, 1, 30}},     {"I32", {4, 1, 26}},
    {"I64", {8, 1, 27}},      {"I16", {2, 1, 25}},
    {"I8", {1, 1, 24}},       {"U8", {1}},
    {"F8_E4M3", {1}},         {"F8_E4M3FNUZ", {1}},
    {"Q4_0", {18, 32, 2}},    {"Q5_1", {24, 32, 7}},
    {"Q4_K", {144, 256, 12}}, {"IQ2_XS", {74, 256, 17}},
    {"NVFP4", {36, 64, 40}}};

std::string contents(const SampleTensor& tensor) {
  const TypeFacts& type = kTypes.at(tensor.type);
  std::int64_t size = type.bytes;
  for (const std::int64_t extent : tensor.shape) size *= extent;
  std::string bytes(size / type.cols, '\0');
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    // Bytes from 0x20 to 0x3E make a modest positive number of every float type.
    bytes[i] = tensor.bytes.empty() ? static_cast<char>(0x20 + (i * i / 3 % 31))
                                    : tensor.bytes[i % tensor.bytes.size()];
  }
  return bytes;
}

template <class T>
void put(std::string& file, T value) {
  file += bytes_of(std::vector{value});
}

void put_string(std::string& file, std::string_view text) {
  put<std::uint64_t>(file, text.size());
  file += text;
}

void pad(std::string& file) { file.resize((file.size() + 31) / 32 * 32); }

SampleModel compressed_tensors(SampleTensors tensors, const std::string& weights) {
  return {
      std::move(tensors),
      R"({"quant_method":"compressed-tensors","config_groups":{"g":{"targets":["Linear"],"weights":)" +
          weights + "}}}"};
}

}  // namespace

std::map<std::string, SampleModel> sample_models() {
  const std::string state =
      R"({"shape":[32,64],"blocksize":64,"nested_blocksize":256,"nested_offset":0.5})";
  const std::string groups = bytes_of<std::int32_t>({0, 1, 1, 0});
  return {
      {"gptq",
       {{{"layer.qweight", {"I32", {8, 32}}},
         {"layer.qzeros", {"I32", {2, 4}}},
         {"layer.scales", {"F16", {2, 32}}},
         {"layer.g_idx", {"I32", {64}, groups}},
         {"layer.bias", {"F16", {32}}}},
        R"({"quant_method":"gptq","bits":4,"group_size":32,"sym":false,"dynamic":{"+:x":{"bits":8}}})"}},
      {"awq",
       {{{"layer.qweight", {"I32", {64, 4}}},
         {"layer.qzeros", {"I32", {2, 4}}},
         {"layer.scales", {"F16", {2, 32}}}},
        R"({"quant_method":"awq","bits":4,"group_size":32,"version":"GEMM"})"}},
      {"pack-quantized",
       compressed_tensors({{"layer.weight_packed", {"I32", {32, 6}}},
                           {"layer.weight_scale", {"BF16", {32, 2}}},
                           {"layer.weight_zero_point", {"I32", {3, 2}}},
                           {"layer.weight_g_idx", {"I32", {64}, groups}},
                           {"layer.weight_shape", {"I64", {2}, bytes_of<std::int64_t>({32, 64})}}},
                          R"({"num_bits":3,"group_size":32,"symmetric":false})")},
      {"int8", compressed_tensors(
                   {{"layer.weight", {"I8", {32, 64}}}, {"layer.weight_scale", {"F32", {32, 1}}}},
                   R"({"num_bits":8})")},
      {"nvfp4",
       {{{"layer.weight", {"U8", {32, 32}}},
         {"layer.weight_scale", {"F8_E4M3", {32, 4}}},
         {"layer.weight_scale_2", {"F32", {}}}},
        R"({"quant_algo":"NVFP4"})"}},
      {"mxfp6-e2m3", compressed_tensors({{"layer.weight_packed", {"U8", {32, 48}}},
                                         {"layer.weight_scale", {"U8", {32, 2}}}},
                                        R"({"num_bits":6,"type":"float","group_size":32})")},
      {"mxfp4",
       {{{"layer_blocks", {"U8", {2, 32, 2, 16}}},
         {"layer_scales", {"U8", {2, 32, 2}}},
         {"layer_bias", {"BF16", {2, 32}}}},
        R"({"quant_method":"mxfp4"})"}},
      {"fp8-block",
       {{{"layer.weight", {"F8_E4M3", {32, 64}}}, {"layer.weight_scale_inv", {"F32", {2, 2}}}},
        R"({"quant_method":"fp8","weight_block_size":[24,48]})"}},
      {"bitsandbytes",
       {{{"layer.weight", {"U8", {1024, 1}}},
         {"layer.weight.absmax", {"U8", {32}}},
         {"layer.weight.quant_map", {"F32", {16}}},
         {"layer.weight.nested_absmax", {"F32", {1}}},
         {"layer.weight.nested_quant_map", {"F32", {256}}},
         {"layer.weight.quant_state.bitsandbytes__fp4", {"U8", {std::ssize(state)}, state}}},
        R"({"load_in_4bit":true})"}},
      {"bf16",
       {{{"layer.weight", {"BF16", {32, 64}}},
         {"h.c_fc.weight", {"F32", {4, 8}}},
         {"h.c_fc.bias", {"F32", {8}}}}}},
      {"gguf-nvfp4",
       {{{"layer.weight", {"NVFP4", {2, 32, 64}}}, {"layer.scale", {"F32", {2}}}}, "", true}},
      {"q5_1",
       {{{"layer.weight", {"Q5_1", {32, 64}}},
         {"layer.bias", {"F32", {32}}},
         {"other.weight", {"Q4_K", {2, 256}}},
         {"rare.weight", {"IQ2_XS", {1, 256}}}},
        "",
        true}},
  };
}

std::string safetensors_file(const SampleTensors& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header.append(",\"")
        .append(name)
        .append(R"(":{"dtype":")")
        .append(tensor.type)
        .append(R"(","shape":[)");
    for (const std::int64_t extent : tensor.shape)
      header.append(std::to_string(extent)).append(",");
    if (!tensor.shape.empty()) header.pop_back();
    header.append(R"(],"data_offsets":[)").append(std::to_string(data.size())).append(",");
    data += contents(tensor);
    header.append(std::to_string(data.size())).append("]}");
  }
  std::string file;
  put_string(file, header + "}  ");
  return file + data;
}

std::string gguf_file(const SampleTensors& tensors, int split_count) {
  std::string file = "GGUF";
  put<std::uint32_t>(file, 3);
  put<std::uint64_t>(file, tensors.size());
  put<std::uint64_t>(file, 3);
  put_string(file, "tokens");
  file += bytes_of<std::uint32_t>({9, 8, 1, 0});  // An array of one string.
  put_string(file, "a");
  put_string(file, "general.alignment");
  file += bytes_of<std::uint32_t>({4, 32});
  put_string(file, "split.count");
  put<std::uint32_t>(file, 2);
  put<std::uint16_t>(file, split_count);

  std::string data;
  for (const auto& [name, tensor] : tensors) {
    put_string(file, name);
    put<std::uint32_t>(file, tensor.shape.size());
    file += bytes_of<std::int64_t>({tensor.shape.rbegin(), tensor.shape.rend()});
    put(file, kTypes.at(tensor.type).ggml_id);
    pad(data);
    put<std::uint64_t>(file, data.size());
    data += contents(tensor);
  }
  pad(file);
  return file + data;
}

Folder::Folder()
    : path_(std::filesystem::temp_directory_path() /
            ("nybble-test-" + std::to_string(std::random_device()()))) {
  std::filesystem::create_directory(path_);
}

Folder::~Folder() { std::filesystem::remove_all(path_); }

void Folder::write(std::string_view name, std::string_view bytes) const {
  std::filesystem::create_directories((path_ / name).parent_path());
  std::filesystem::remove(path_ / name);  // Whoever has the old file mapped keeps it.
  std::ofstream(path_ / name, std::ios::binary) << bytes;
}

void Folder::write(const SampleModel& model) const {
  if (model.gguf) {
    write("model.gguf", gguf_file(model.tensors));
    return;
  }
  write("model.safetensors", safetensors_file(model.tensors));
  write("config.json",
        model.config.empty() ? "{}" : R"({"quantization_config":)" + model.config + "}");
}

}  // namespace nybble::test
