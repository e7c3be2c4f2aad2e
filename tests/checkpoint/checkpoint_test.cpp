#include "nybble/checkpoint.hpp"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>

#include "checkpoint/sample_files.hpp"
#include "format/values.hpp"
#include "support/environment.hpp"

namespace nybble::test {
namespace {

namespace fs = std::filesystem;

std::string contents_of(const fs::path& path) {
  return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}

std::vector<float> floats_of(MatrixView view) {
  std::vector<float> values(view.rows * view.cols);
  convert(view, {values.data(), DType::f32, view.rows, view.cols});
  return values;
}

testing::AssertionResult is_bad(const fs::path& path, const std::vector<std::string>& parts) {
  return refuses([&] { const Checkpoint opened(path); }, parts, ErrorKind::bad_file);
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

class Checkpoints : public testing::Test {
 public:
  Folder folder;
  std::map<std::string, SampleModel> models = sample_models();
  SampleModel& gptq = models.at("gptq");

  [[nodiscard]] Checkpoint open(const SampleModel& model) const {
    folder.write(model);
    return Checkpoint(folder.path());
  }
  static bool has_the_gptq_layer(const fs::path& path) {
    const Folder plain;
    plain.write(sample_models().at("gptq"));
    return Checkpoint(path).load("layer") == Checkpoint(plain.path()).load("layer");
  }
  /// Puts each tensor in a shard of its own.
  void write_shards(const SampleTensors& tensors, const std::string& extension) const {
    std::string index;
    for (int i = 0; const auto& entry : tensors) {
      const int count = static_cast<int>(tensors.size());
      const std::string name =
          "model-0000" + std::to_string(++i) + "-of-0000" + std::to_string(count) + extension;
      folder.write(name,
                   extension == ".gguf" ? gguf_file({entry}, count) : safetensors_file({entry}));
      index += ",\"" + entry.first + "\":\"" + name + '"';
    }
    if (extension != ".gguf")
      folder.write("model.safetensors.index.json", R"({"weight_map":{)" + index.substr(1) + "}}");
  }
};

TEST(PublishedLayers, DecodeToWhatTheirOwnLibrariesGive) {
  const std::string data = setting("NYBBLE_TEST_DATA");
  if (data.empty()) GTEST_SKIP() << "NYBBLE_TEST_DATA is not set";
  int compared = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(data)) {
    const fs::path& folder = entry.path();
    if (!fs::exists(folder / "expected.npy")) continue;
    const Checkpoint checkpoint(folder);
    ASSERT_EQ(checkpoint.layers().size(), 1) << folder;
    const std::vector<float> values = values_of(checkpoint.load(checkpoint.layers()[0].name));
    const std::string npy = contents_of(folder / "expected.npy");
    const std::string_view bytes = std::string_view(npy).substr(npy.find('\n') + 1);
    std::vector<float> expected(bytes.size() / sizeof(float));
    std::memcpy(expected.data(), bytes.data(), bytes.size());
    EXPECT_TRUE(values == expected) << folder;
    ++compared;
  }
  EXPECT_GT(compared, 0);
}

TEST_F(Checkpoints, TellEachConventionAndShape) {
  for (const auto& [source, model] : models) {
    const Folder own;
    own.write(model);
    const Checkpoint checkpoint(own.path());
    const LayerInfo* layer = checkpoint.find(model.gguf ? "layer.weight" : "layer");
    ASSERT_NE(layer, nullptr) << source;
    EXPECT_EQ(layer->source, source);
    EXPECT_TRUE(layer->rows == 32 && layer->cols == 64) << source << ": " << layer->reason;
    EXPECT_EQ(layer->kind, source == "bf16" ? LayerKind::floating : LayerKind::quantized);
  }
}

/// The sample models, and some with several bands of rows, by name.
std::map<std::string, SampleModel> models_to_cut() {
  std::map<std::string, SampleModel> models = sample_models();
  const auto add_tall = [&](const std::string& name, const SampleTensors& changed) {
    SampleModel& tall = models["tall " + name] = models.at(name);
    tall.tensors.erase("layer.bias");
    for (const auto& [part, tensor] : changed) tall.tensors.insert_or_assign(part, tensor);
  };
  add_tall("gptq", {{"layer.qweight", {"I32", {8, 296}}},
                    {"layer.qzeros", {"I32", {2, 37}}},
                    {"layer.scales", {"F16", {2, 296}}}});
  add_tall("awq", {{"layer.qweight", {"I32", {160, 37}}},
                   {"layer.qzeros", {"I32", {5, 37}}},
                   {"layer.scales", {"F16", {5, 296}}}});
  add_tall("fp8-block", {{"layer.weight", {"F8_E4M3", {296, 100}}},
                         {"layer.weight_scale_inv", {"F32", {13, 3}}}});
  add_tall("nvfp4", {{"layer.weight", {"U8", {296, 56}}},
                     {"layer.weight_scale", {"F8_E4M3", {296, 7}}},
                     {"layer.weight_scale_2", {"F32", {296}}}});
  const std::string state = R"({"shape":[296,75],"blocksize":64})";
  add_tall("bitsandbytes",
           {{"layer.weight", {"U8", {11100, 1}}},
            {"layer.weight.absmax", {"F32", {347}}},
            {"layer.weight.quant_state.bitsandbytes__fp4", {"U8", {std::ssize(state)}, state}}});
  models.erase("bf16");
  return models;
}

TEST_F(Checkpoints, GiveAnyShardTheValuesOfTheWhole) {
  for (const auto& [source, model] : models_to_cut()) {
    const Folder own;
    own.write(model);
    const Checkpoint checkpoint(own.path());
    const LayerInfo& layer = *checkpoint.find(model.gguf ? "layer.weight" : "layer");
    const auto expert = layer.experts != 0 ? std::optional<std::int64_t>(1) : std::nullopt;
    const std::vector<float> whole = values_of(checkpoint.load(layer.name, expert));
    const std::int64_t n = layer.rows;
    const std::int64_t k = layer.cols;
    for (const Shard& shard : {Shard{n / 2, n, 0, k}, Shard{0, n, 32, k}, Shard{0, n, 0, 32},
                               Shard{1, n - 1, 5, 38}, Shard{n - 3, n, 33, k - 2}}) {
      std::vector<float> expected;
      for (std::int64_t row = shard.row_begin; row < shard.row_end; ++row) {
        const auto start = whole.begin() + (row * k);
        expected.insert(expected.end(), start + shard.col_begin, start + shard.col_end);
      }
      EXPECT_TRUE(values_of(checkpoint.load_shard(layer.name, shard, expert)) == expected)
          << source << " from " << shard.row_begin << ", " << shard.col_begin;
    }
    EXPECT_TRUE(refuses([&] { (void)checkpoint.load_shard(layer.name, {0, n + 1, 0, k}, expert); },
                        {"the shard has rows", "expected a part of layer"}));
  }
}

TEST_F(Checkpoints, LoadFromShardsWithOrWithoutTheirIndex) {
  folder.write("quantize_config.json", gptq.config);
  folder.write("consolidated.safetensors", "not read");
  write_shards(gptq.tensors, ".safetensors");
  EXPECT_TRUE(has_the_gptq_layer(folder.path()));
  EXPECT_EQ(Checkpoint(folder / "model-00003-of-00005.safetensors").layers()[0].kind,
            LayerKind::unsupported);
  folder.write("model-00001-of-00005.safetensors", safetensors_file({}));
  EXPECT_TRUE(is_bad(folder.path(), {"model-00001", "'layer.bias' is missing"}));

  fs::remove(folder / "model.safetensors.index.json");
  EXPECT_TRUE(is_bad(folder.path(), {"consolidated.safetensors", "no index"}));
  fs::remove(folder / "consolidated.safetensors");
  EXPECT_TRUE(has_the_gptq_layer(folder.path()));
  fs::remove(folder / "model-00002-of-00005.safetensors");
  EXPECT_TRUE(is_bad(folder.path(), {"model-00002-of-00005.safetensors"}));
  folder.write("model.safetensors.index.json", R"({"weight_map":{"a":"../other.safetensors"}})");
  EXPECT_TRUE(is_bad(folder.path(), {"outside"}));
}

TEST_F(Checkpoints, LoadThroughTheLinksOfACache) {
  folder.write("blobs/1f", safetensors_file(gptq.tensors));
  folder.write("blobs/2e", R"({"quantization_config":)" + gptq.config + "}");
  fs::create_directory(folder / "snapshot");
  fs::create_symlink("../blobs/1f", folder / "snapshot/model.safetensors");
  fs::create_symlink("../blobs/2e", folder / "snapshot/config.json");
  EXPECT_TRUE(has_the_gptq_layer(folder / "snapshot"));
  EXPECT_TRUE(has_the_gptq_layer(folder / "snapshot/model.safetensors"));
  fs::remove(folder / "blobs/2e");
  EXPECT_TRUE(is_bad(folder / "snapshot", {"config.json"}));
}

TEST_F(Checkpoints, FindTheConfigWhereverAndHoweverItIsSaved) {
  folder.write("gptq_model-4bit-32g.safetensors", safetensors_file(gptq.tensors));
  EXPECT_NE(Checkpoint(folder.path()).layers()[0].reason.find("config"), std::string::npos);
  folder.write(
      "config.json",
      "\xEF\xBB\xBF{\r\n\"limit\": [NaN, -Infinity],\r\n\"text_config\":{\"quantization_config\":" +
          gptq.config + "}}\r\n");
  EXPECT_TRUE(has_the_gptq_layer(folder.path()));
  folder.write("config.json", R"({"quantization_config":null})");
  folder.write("quantize_config.json", R"({"bits":4,"group_size":32,"sym":false})");
  EXPECT_TRUE(has_the_gptq_layer(folder.path()));

  folder.write("config.json", R"({"quantization_config":{"quant_method":"gptq"}})");
  folder.write("quantize_config.json", R"({"checkpoint_format":"gptq_v2"})");
  EXPECT_EQ(Checkpoint(folder.path()).layers()[0].source, "gptq_v2");
  folder.write("config.json", R"({"quantization_config":{"quant_method":"gptq","format":"gptq"}})");
  EXPECT_TRUE(is_bad(folder.path(), {"'gptq'", "'gptq_v2'"}));
  folder.write("config.json", "{\n\"a\": 1,\n}");
  EXPECT_TRUE(is_bad(folder.path(), {"config.json", "line 3"}));
  folder.write("config.json", R"({"quantization_config":{"quant_method":"gptq","bits":"four"}})");
  EXPECT_TRUE(is_bad(folder.path(), {"config.json", "'bits'", "four"}));
}

TEST_F(Checkpoints, LoadHoweverTheirPathsAreSpelled) {
  const std::string config = R"({"quantization_config":)" + gptq.config + "}";
  folder.write("my mod\u00e8le/MODEL.SAFETENSORS", safetensors_file(gptq.tensors));
  folder.write("my mod\u00e8le/Config.JSON", config);
  for (const std::string ending : {"", "/", "/.", "/MODEL.SAFETENSORS"})
    EXPECT_TRUE(has_the_gptq_layer(folder / ("my mod\u00e8le" + ending))) << ending;

  folder.write("CONFIG.JSON", config);
  folder.write("M-00001-OF-00002.SAFETENSORS", safetensors_file({}));
  folder.write("M-00002-OF-00002.SAFETENSORS", safetensors_file(gptq.tensors));
  EXPECT_TRUE(has_the_gptq_layer(folder.path()));
}

TEST_F(Checkpoints, MixWidthsFloatsAndUnsupportedLayers) {
  gptq.tensors.merge(SampleTensors{{"x.10.qweight", {"I32", {16, 32}}},
                                   {"x.10.qzeros", {"I32", {2, 8}}},
                                   {"x.10.scales", {"F16", {2, 32}}},
                                   {"x.9.weight", {"F16", {3, 5}}},
                                   {"x.9.norm.weight", {"F16", {5}}},
                                   {"y.weight", {"F8_E4M3FNUZ", {4, 4}}}});
  const Checkpoint checkpoint = open(gptq);
  std::vector<std::string> names;
  for (const LayerInfo& layer : checkpoint.layers()) names.push_back(layer.name);
  EXPECT_EQ(names, (std::vector<std::string>{"layer", "x.9", "x.10", "y"}));
  EXPECT_EQ(checkpoint.load("x.10").format().bits, 8);
  EXPECT_EQ(checkpoint.load_float("x.9").view.cols, 5);
  EXPECT_TRUE(checkpoint.bias("layer").size == 32 && checkpoint.bias("x.9").size == 0);
  EXPECT_EQ(checkpoint.tensor("x.9.norm.weight").shape, std::vector<std::int64_t>{5});
  EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.load("y"); }, {"'y'", "F8_E4M3FNUZ"},
                      ErrorKind::unsupported));
  EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.load("x.9"); }, {"not quantized"}));
  EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.load("z"); }, {"no layer 'z'"}));
}

TEST_F(Checkpoints, NameLayoutsThatTheyWouldMisread) {
  const auto reason = [&](const SampleModel& model) { return open(model).find("layer")->reason; };
  EXPECT_NE(reason({gptq.tensors, R"({"quant_method":"gptq","checkpoint_format":"marlin"})"})
                .find("marlin"),
            std::string::npos);
  EXPECT_NE(
      reason({models.at("awq").tensors, R"({"quant_method":"awq","version":"gemv"})"}).find("gemv"),
      std::string::npos);
  EXPECT_NE(reason({models.at("fp8-block").tensors, R"({"quant_method":"quark"})"}).find("quark"),
            std::string::npos);
  SampleModel& smoothed = models.at("nvfp4");
  smoothed.tensors["layer.pre_quant_scale"] = {"F16", {64}};
  EXPECT_NE(reason(smoothed).find("pre_quant_scale"), std::string::npos);
}

TEST_F(Checkpoints, GiveOneExpertAtATime) {
  models.at("gguf-nvfp4").tensors["layer.weight"].bytes =
      "8";  // Scales of 1, and codes of -0 and 1.5.
  models.at("gguf-nvfp4").tensors["layer.scale"].bytes = bytes_of<float>({1, 3});
  const Checkpoint checkpoint = open(models.at("gguf-nvfp4"));
  EXPECT_EQ(checkpoint.layers()[0].experts, 2);
  EXPECT_EQ(values_of(checkpoint.load("layer.weight", 1))[8], 4.5);
  EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.load("layer.weight"); }, {"2 experts"}));
  EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.load("layer.weight", 2); }, {"0 to 1"}));
}

TEST_F(Checkpoints, TurnConv1dWeightsAround) {
  const std::string counting = bytes_of<float>({0, 1, 2, 3, 4, 5});
  const Checkpoint checkpoint = open({{{"h.0.c_fc.weight", {"F32", {2, 3}, counting}},
                                       {"h.0.c_fc.bias", {"F32", {3}}},
                                       {"h.0.c_proj.weight", {"F32", {2, 2}, counting}},
                                       {"wte.weight", {"F32", {2, 3}, counting}}}});
  EXPECT_EQ(checkpoint.find("h.0.c_fc")->rows, 3);
  EXPECT_EQ(floats_of(checkpoint.load_float("h.0.c_fc").view),
            (std::vector<float>{0, 3, 1, 4, 2, 5}));
  EXPECT_EQ(floats_of(checkpoint.load_float("h.0.c_proj").view), (std::vector<float>{0, 2, 1, 3}));
  EXPECT_EQ(floats_of(checkpoint.load_float("wte").view), (std::vector<float>{0, 1, 2, 3, 4, 5}));
  EXPECT_TRUE(
      refuses([&] { quantize_checkpoint(folder.path(), folder / "out", Format::parse("int8")); },
              {"h.0.c_fc", "Conv1D"}, ErrorKind::unsupported));
}

TEST_F(Checkpoints, JoinASplitGgufFromAnyOfItsFiles) {
  write_shards(models.at("q5_1").tensors, ".gguf");
  for (const fs::path& path : {folder.path(), folder / "model-00003-of-00004.gguf"}) {
    const Checkpoint checkpoint(path);
    EXPECT_EQ(checkpoint.layers().size(), 3);
    EXPECT_EQ(checkpoint.bias("layer.weight").size, 32);
    EXPECT_EQ(checkpoint.load("other.weight").format().name(), "q4_k");
    EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.load("rare.weight"); }, {"iq2_xs"},
                        ErrorKind::unsupported));
  }
  fs::remove(folder / "model-00004-of-00004.gguf");
  EXPECT_TRUE(is_bad(folder / "model-00001-of-00004.gguf", {"model-00004-of-00004.gguf"}));
}

TEST_F(Checkpoints, ThatAreCutOffAnywhereAreRefused) {
  for (const std::string& file :
       {safetensors_file(gptq.tensors), gguf_file(models.at("q5_1").tensors)}) {
    for (std::size_t size = file.size() - 1; size < file.size(); size -= 7) {
      folder.write("cut", file.substr(0, size));
      ASSERT_TRUE(is_bad(folder / "cut", {"cut: "})) << size;
    }
  }
}

TEST_F(Checkpoints, WithDamagedHeadersAreRefusedByName) {
  const auto is_refused = [&](const std::string& bytes, const std::vector<std::string>& parts) {
    folder.write("damaged", bytes);
    return is_bad(folder / "damaged", parts);
  };
  const std::string huge = bytes_of<std::int64_t>({1LL << 60});
  std::string file = safetensors_file(gptq.tensors);
  EXPECT_TRUE(is_refused(huge + file.substr(8), {"damaged", "header claims"}));
  EXPECT_TRUE(
      is_refused(replaced(file, "[8,32]", "[9,32]"), {"layer.qweight", "1024 bytes", "1152"}));
  EXPECT_TRUE(
      is_refused(replaced(file, "[64,320]", "[60,316]"), {"layer.g_idx", "starts at byte 60"}));
  --file[0];
  EXPECT_TRUE(is_refused(file, {"after its header"}));
  EXPECT_TRUE(is_refused(bytes_of<std::int64_t>({1000}) + std::string(1000, '['), {"nested"}));
  EXPECT_TRUE(is_refused("version https://git-lfs.github.com/spec/v1\n", {"Git LFS"}));

  file = gguf_file(models.at("q5_1").tensors);
  EXPECT_TRUE(is_refused(std::string(file).replace(8, 8, huge), {"tensors", "limit"}));
  EXPECT_TRUE(is_refused(std::string(file).replace(24, 8, huge), {"header claims"}));
  EXPECT_TRUE(
      is_refused(replaced(file, bytes_of<std::int64_t>({64, 32}), bytes_of<std::int64_t>({64, 16})),
                 {"other.weight", "starts at"}));
  EXPECT_TRUE(is_refused(replaced(file, bytes_of<std::int64_t>({64, 32}), huge + huge),
                         {"layer.weight", "2^48"}));
  EXPECT_TRUE(is_bad(folder / "absent", {"absent", "No such file"}));
}

TEST_F(Checkpoints, WhoseTensorsDisagreeAreRefusedByName) {
  gptq.tensors["layer.g_idx"].bytes = bytes_of<std::int32_t>({0, 2});
  EXPECT_TRUE(refuses([&] { std::ignore = open(gptq).load("layer"); },
                      {"model.safetensors", "layer.g_idx"}, ErrorKind::bad_file));
  gptq.tensors["layer.scales"].shape = {2, 16};
  folder.write(gptq);
  EXPECT_TRUE(is_bad(folder.path(), {"model.safetensors", "layer.scales", "[2,16]", "[2,32]"}));
  for (const auto& [source, part] : {std::pair("awq", "layer.qweight"),
                                     {"pack-quantized", "layer.weight_zero_point"},
                                     {"nvfp4", "layer.weight_scale_2"},
                                     {"bitsandbytes", "layer.weight.nested_absmax"},
                                     {"mxfp4", "layer_scales"}}) {
    models.at(source).tensors.erase(part);
    folder.write(models.at(source));
    EXPECT_TRUE(is_bad(folder.path(), {part, "missing"}));
  }
}

TEST_F(Checkpoints, WithActOrderNeedTheirGroups) {
  gptq.config = replaced(gptq.config, R"("sym")", R"("desc_act":true,"sym")");
  EXPECT_EQ(open(gptq).layers()[0].kind, LayerKind::quantized);
  gptq.tensors["layer.g_idx"].bytes = bytes_of<std::int32_t>({0});
  folder.write(gptq);
  EXPECT_TRUE(is_bad(folder.path(), {"layer.g_idx", "unset", "act-order"}));
  gptq.tensors.erase("layer.g_idx");
  folder.write(gptq);
  EXPECT_TRUE(is_bad(folder.path(), {"layer.g_idx", "missing", "act-order"}));
  gptq.config = replaced(gptq.config, R"("sym")", R"("static_groups":true,"sym")");
  EXPECT_EQ(open(gptq).layers()[0].kind, LayerKind::quantized);

  SampleModel& packed = models.at("pack-quantized");
  packed.tensors.erase("layer.weight_g_idx");
  packed.config = replaced(packed.config, R"("num_bits")", R"("actorder":"weight","num_bits")");
  EXPECT_EQ(open(packed).layers()[0].kind, LayerKind::quantized);
  folder.write({packed.tensors, replaced(packed.config, R"("weight")", R"("group")")});
  EXPECT_TRUE(is_bad(folder.path(), {"layer.weight_g_idx", "act-order"}));
}

TEST_F(Checkpoints, DoNotGuessBetweenSchemesThatDecodeDifferently) {
  SampleModel model = {{{"mlp.weight", {"I8", {4, 192}}}, {"mlp.weight_scale", {"F32", {4, 2}}}},
                       R"({"quant_method":"compressed-tensors","config_groups":{
                           "a":{"targets":["re:.*attn.*"],"weights":{"group_size":128}},
                           "b":{"targets":["re:.*mlp.*"],"weights":{"group_size":96}}}})"};
  EXPECT_TRUE(refuses([&] { std::ignore = open(model).load("mlp"); }, {"128 and 96"},
                      ErrorKind::unsupported));
  model.config = replaced(model.config, "re:.*mlp.*", "mlp");
  EXPECT_EQ(open(model).load("mlp").format().group, 96);
}

TEST_F(Checkpoints, ThatContradictThemselvesAreRefused) {
  gptq.tensors["layer.bias"].shape = {5};
  folder.write(gptq);
  EXPECT_TRUE(is_bad(folder.path(), {"layer.bias", "[5]"}));
  gptq.tensors.erase("layer.bias");
  gptq.tensors["layer.g_idx"].shape = {60};
  folder.write(gptq);
  EXPECT_TRUE(is_bad(folder.path(), {"layer.qweight", "beyond K = 60"}));
  SampleModel& int8 = models.at("int8");
  int8.tensors["layer.weight_scale"].shape = {32, 2};
  int8.config = replaced(int8.config, R"("num_bits")", R"("strategy":"channel","num_bits")");
  folder.write(int8);
  EXPECT_TRUE(is_bad(folder.path(), {"layer.weight_scale", "2 groups"}));
}

TEST_F(Checkpoints, ListVariantsThatTheyCannotRead) {
  const auto is_unsupported = [&](const SampleModel& model, const std::string& cause) {
    return refuses([&] { std::ignore = open(model).load("layer"); }, {cause},
                   ErrorKind::unsupported);
  };
  SampleModel& fp8 = models.at("fp8-block");
  fp8.tensors["layer.weight_zero_point"] = {"F32", {2, 2}};
  EXPECT_TRUE(is_unsupported(fp8, "zero points"));
  fp8.tensors["layer.weight_zero_point"].bytes = bytes_of<float>({0});
  EXPECT_EQ(open(fp8).find("layer")->kind, LayerKind::quantized);
  models.at("mxfp6-e2m3").tensors["layer.weight_scale"].type = "F32";
  EXPECT_TRUE(is_unsupported(models.at("mxfp6-e2m3"), "f32 scales"));
  SampleModel& awq = models.at("awq");
  awq.tensors.erase("layer.qzeros");
  awq.config = replaced(awq.config, R"("bits")", R"("zero_point":false,"bits")");
  EXPECT_TRUE(is_unsupported(awq, "without zero points"));
  const SampleModel stacks = {{{"layer.weight", {"F16", {2, 8, 64}}},
                               {"conv1d.weight", {"F16", {2, 8, 64}}},
                               {"upsample.weight", {"F16", {8, 8, 3}}}}};
  EXPECT_TRUE(is_unsupported(stacks, "stacked experts"));
  EXPECT_EQ(open(stacks).layers().size(), 1);
}

class Quantizing : public Checkpoints {
 public:
  Folder results;
  fs::path result = results / "out";
  SampleTensors tensors = {{"embed.weight", {"BF16", {8, 96}}},
                           {"h.0.norm.weight", {"F32", {3}}},
                           {"h.0.q_proj.weight", {"BF16", {37, 96}}},
                           {"h.0.k_proj.weight", {"BF16", {130, 96}, "\x11\x3B\x50\xBC\x70\x3A"}},
                           {"h.0.odd.weight", {"F16", {4, 40}}},
                           {"h.0.down.weight", {"F32", {5, 256}}}};

  Quantizing() {
    write_shards(tensors, ".safetensors");
    folder.write("config.json", "\xEF\xBB\xBF{\"limit\": Infinity, \"name\": \"}\" }\r\n");
    folder.write("tokenizer.json", "tokens");
  }
  QuantizeReport run(const char* format, const QuantizeCheckpointOptions& options = {}) const {
    return quantize_checkpoint(folder.path(), result, Format::parse(format), options);
  }
};

TEST_F(Quantizing, WritesWhatQuantizeGives) {
  const Checkpoint source(folder.path());
  for (const char* format : {"int2-g16", "int3-g32-zp", "int4-g128", "int5", "int6-zp", "int8",
                             "mxfp4", "mxfp6-e2m3", "mxfp8", "fp8", "fp8-block"}) {
    fs::remove_all(result);
    const QuantizeReport report = run(format);
    const Checkpoint written(result);
    for (const auto& [name, chosen, note] : report.layers) {
      const FloatMatrix weights = source.load_float(name);
      if (chosen) {
        EXPECT_EQ(values_of(written.load(name)), values_of(quantize(weights.view, *chosen)))
            << format << ' ' << name;
      } else {
        EXPECT_EQ(floats_of(written.load_float(name).view), floats_of(weights.view));
      }
    }
    EXPECT_EQ(written.find("h.0.q_proj")->kind, LayerKind::quantized) << format;
    EXPECT_EQ(written.find("embed")->kind, LayerKind::floating);
  }
}

TEST_F(Quantizing, ReportsAndCarriesTheRestOver) {
  folder.write("templates/more/chat.jinja", "chat");
  folder.write("original/model.pth", "weights");
  std::vector<std::int64_t> done;
  const QuantizeReport report = run(
      "int4-g128", {.keep_float = {"k_proj"}, .progress = [&](const QuantizeProgress& progress) {
                      done.push_back(progress.done);
                    }});
  EXPECT_TRUE(done.size() == tensors.size() && std::ranges::is_sorted(done) &&
              done.back() == report.source_bytes);
  std::vector<std::string> formats;
  formats.reserve(report.layers.size());
  for (const auto& layer : report.layers)
    formats.push_back(layer.format ? layer.format->name() : layer.note);
  EXPECT_EQ(formats, (std::vector<std::string>{"not a projection", "int4-g128-f32", "as asked",
                                               "groups of 128 do not divide K = 40", "int4-g32"}));
  EXPECT_EQ(contents_of(result / "tokenizer.json"), "tokens");
  EXPECT_EQ(contents_of(result / "templates/more/chat.jinja"), "chat");
  EXPECT_EQ(report.left_out, std::vector<std::string>{"original"});
  EXPECT_FALSE(fs::exists(result / "original"));
  EXPECT_TRUE(
      contents_of(result / "config.json").starts_with("{\"limit\": Infinity, \"name\": \"}\",\n"));
}

TEST_F(Quantizing, GivesFusedProjectionsOneGlobalScale) {
  run("nvfp4");
  const Checkpoint written(result);
  const auto global = [&](const char* name) { return written.load(name).planes().row_factors[0]; };
  EXPECT_EQ(global("h.0.q_proj"), global("h.0.k_proj"));
  EXPECT_NE(global("h.0.q_proj"), global("h.0.down"));
}

TEST_F(Quantizing, LeavesNothingBehindIfStopped) {
  const auto stop = [&](const QuantizeProgress& progress) {
    EXPECT_FALSE(fs::exists(result));
    if (progress.done == progress.total) throw Error(ErrorKind::invalid_argument, "stop");
  };
  EXPECT_TRUE(refuses([&] { run("int4", {.progress = stop}); }, {"stop"}));
  tensors["h.0.q_proj.weight"].bytes = "\xFF";
  write_shards(tensors, ".safetensors");
  EXPECT_TRUE(refuses([&] { run("int4"); }, {"h.0.q_proj", "finite"}, ErrorKind::bad_file));
  EXPECT_TRUE(fs::is_empty(results.path()));
}

TEST_F(Quantizing, OverwritesNothingThroughLinks) {
  fs::create_symlink(folder.path(), result);
  EXPECT_TRUE(refuses([&] { run("int4"); }, {"exists"}));
}

TEST_F(Quantizing, OverwritesNothing) {
  const Format int4 = Format::parse("int4");
  for (const fs::path& taken : {folder.path(), folder / "config.json"}) {
    EXPECT_TRUE(refuses([&] { quantize_checkpoint(folder.path(), taken, int4); }, {"exists"}));
  }
  EXPECT_TRUE(
      refuses([&] { run("nf4"); }, {"cannot hold nf4", "int6 or int8"}, ErrorKind::unsupported));
  EXPECT_TRUE(refuses([&] { run("int4", {.keep_float = {"q_porj"}}); }, {"q_porj"}));
  fs::create_directory(result);
  run("int4");
  EXPECT_TRUE(refuses([&] { quantize_checkpoint(result, results / "again", int4); },
                      {"already quantized"}));
}

}  // namespace
}  // namespace nybble::test
