// Groups of products, described on the host or on the device, and expert layers.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>

#include "conformance/allocation_count.hpp"
#include "conformance/sweep.hpp"
#include "nybble/device_group.hpp"
#include "nybble/experts.hpp"
#include "nybble/reference.hpp"
#include "support/pools.hpp"

namespace nybble::test {
namespace {

/// An array in guarded memory on the device under test.
template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(std::size_t size) : memory_(test_device(), size * sizeof(T)) {}
  explicit DeviceArray(const std::vector<T>& values) : DeviceArray(values.size()) {
    memory_.write(std::as_bytes(std::span(values)));
  }

  [[nodiscard]] T* data() const { return reinterpret_cast<T*>(memory_.span().data()); }
  [[nodiscard]] std::vector<T> values() const {
    EXPECT_TRUE(memory_.surroundings_are_intact());
    const Bytes bytes = memory_.read();
    std::vector<T> values(bytes.size() / sizeof(T));
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(values)).begin());
    return values;
  }

 private:
  GuardedMemory memory_;
};

/// Members of one kind, each with its own shape, alpha and beta. The third has no rows.
std::deque<Product> members_like(Case test, int count) {
  std::mt19937 engine(test.seed);
  std::deque<Product> products;
  for (int i = 0; i < count; ++i, ++test.seed) {
    test.m = i == 2 ? 0 : 1 + (engine() % (i % 2 == 0 ? 70 : 8));
    test.n = 256 + (2 * (engine() % 20));
    test.k = 32 + (engine() % 200);
    test.alpha = static_cast<float>(1 + (engine() % 5));
    test.beta = static_cast<float>(engine() % 3);
    test.bias = i % 2 == 0 ? std::optional(DType::f32) : std::nullopt;
    products.emplace_back(test);
  }
  return products;
}

std::vector<Case> kinds_of_group() {
  std::vector<Case> kinds;
  for (const Family& family : sample_families()) {
    kinds.push_back({.family = family,
                     .a = kDTypes.at((kinds.size() + 1) % 3),
                     .placement = {static_cast<int>(kinds.size() % 2), kinds.size() % 2 == 1},
                     .gated = kinds.size() == 1,
                     .seed = 100 * kinds.size()});
  }
  const Scaling swizzled = {"nvfp4", ScaleLayout::swizzled};
  kinds.push_back({.c = DType::f16,
                   .scaled_a = swizzled,
                   .scaled_b = swizzled,
                   .scaled_d = Scaling{"nvfp4", ScaleLayout::swizzled, 2, true, true}});
  kinds.push_back(
      {.family = {"mxfp6"}, .d = DType::bf16, .device_alpha = 3, .scaled_a = Scaling{"mxfp8"}});
  kinds.push_back({.a = DType::bf16, .scaled_b = Scaling{"fp8-block"}});
  return kinds;
}

/// On CUDA, whether one launch of a loop over tiles from many members takes them all.
bool is_one_grouped_loop(const std::string& kernel) {
  return !kernel.contains(" + ") &&
         (kernel.contains("-grouped/") || kernel.contains("/scaled-mma/"));
}

/// The distinct kernels that the problems take one by one.
std::string kernels_alone(std::span<const Problem> problems) {
  std::string names;
  for (const Problem& problem : problems) {
    const std::string name = kernel_name(problem) + " + ";
    if (problem.m() != 0 && !names.contains(name)) names += name;
  }
  return names.substr(0, names.rfind(" + "));
}

TEST(Groups, MembersOfOneKindShareACall) {
  for (const Case& kind : kinds_of_group()) {
    std::deque<Product> products = members_like(kind, kind.seed == 0 ? 40 : 4);
    std::vector<Problem> problems;
    problems.reserve(products.size());
    for (Product& product : products) problems.push_back(product.problem());
    const GuardedMemory workspace(test_device(), workspace_size(problems), 1);
    matmul(problems, {.workspace = workspace.span()});
    for (Product& product : products) EXPECT_TRUE(product.verify());
    EXPECT_TRUE(workspace.surroundings_are_intact());
    const std::string kernel = kernel_name(problems);
    if (test_device().kind == DeviceKind::cuda) {
      EXPECT_PRED1(is_one_grouped_loop, kernel);
    } else {
      EXPECT_EQ(kernel, kernels_alone(problems));
    }
  }
}

TEST(Groups, ShapesAndPointersMayBeOnlyOnTheDevice) {
  for (const Case& kind : kinds_of_group()) {
    std::deque<Product> products = members_like(kind, 5);
    std::vector<GroupMember> members;
    members.reserve(products.size() + 2);
    for (Product& product : products) members.push_back(GroupMember::of(product.problem()));
    members.push_back({.m = 71, .n = 8, .k = 32});  // Too large, and with nothing to point to.
    members.push_back({.m = 4, .n = -1, .k = 32});
    const DeviceArray table(members);
    DeviceGroup group = {table.data(), std::ssize(members), products[0].problem(), 70, 300, 400};
    group.pattern.epilogue.c.dtype = kind.c;
    const GuardedMemory workspace(test_device(), workspace_size(group), 1);
    for (const auto memory : {std::span<std::byte>(), workspace.span()}) {
      for (Product& product : products) product.reset();
      matmul(group, {.workspace = memory});
      for (Product& product : products) EXPECT_TRUE(product.verify());
    }
    EXPECT_TRUE(workspace.surroundings_are_intact());
    const std::string kernel = kernel_name(group);
    if (test_device().kind == DeviceKind::cuda) {
      EXPECT_PRED1(is_one_grouped_loop, kernel);
    } else if (test_device().kind == DeviceKind::xe) {
      EXPECT_TRUE(kernel.ends_with("/plain")) << kernel;
    } else {
      Case largest = kind;
      std::tie(largest.m, largest.n, largest.k) = std::tie(group.max_m, group.max_n, group.max_k);
      EXPECT_EQ(kernel, kernel_name(Product(largest).problem()));
    }
  }
}

/// Seeded choices, among which some are out of range, unmapped or repeated.
struct Choices {
  std::int64_t tokens;
  std::int64_t top_k;
  std::int64_t experts;
  std::vector<std::int32_t> map;
  std::vector<std::int64_t> ids;

  Choices(std::int64_t token_count, std::int64_t each, std::int64_t expert_count, bool mapped)
      : tokens(token_count), top_k(each), experts(expert_count), ids(tokens * top_k) {
    std::mt19937 engine(tokens);
    if (mapped) {
      map.resize(experts + 3);
      std::ranges::iota(map, -2);
      std::ranges::shuffle(map, engine);
    }
    for (std::int64_t& id : ids) id = static_cast<std::int64_t>(engine() % (experts + 5)) - 1;
    if (ids.size() > 4) ids[4] = (std::int64_t{1} << 32) + 1;
  }

  [[nodiscard]] std::int64_t expert_of(std::int64_t slot) const {
    std::int64_t id = ids[slot];
    if (!map.empty()) id = id >= 0 && id < std::ssize(map) ? map[id] : -1;
    return id < experts ? std::max<std::int64_t>(id, -1) : -1;
  }
  [[nodiscard]] std::vector<std::int32_t> slots_of(std::int64_t expert) const {
    std::vector<std::int32_t> slots;
    for (std::int32_t slot = 0; slot < std::ssize(ids); ++slot) {
      if (expert_of(slot) == expert) slots.push_back(slot);
    }
    return slots;
  }
};

/// Choices on the device, and room for their order.
struct Sorting {
  DeviceArray<std::int64_t> ids;
  DeviceArray<std::int32_t> map;
  DeviceArray<std::int32_t> offsets;
  DeviceArray<std::int32_t> slots;
  DeviceArray<std::int32_t> positions;
  Routing routing;
  ExpertOrder order;

  explicit Sorting(const Choices& c)
      : ids(c.ids),
        map(c.map),
        offsets(c.experts + 1),
        slots(c.ids.size()),
        positions(c.ids.size()),
        routing{c.tokens,
                c.top_k,
                ids.data(),
                ElementType::i64,
                c.map.empty() ? nullptr : map.data(),
                std::ssize(c.map)},
        order{c.tokens, c.top_k, c.experts, offsets.data(), slots.data(), positions.data()} {
    sort_by_expert(test_device(), routing, order);
  }
};

TEST(Experts, SortingIsStableAndDropsWhatIsNotHere) {
  for (const auto& [tokens, top_k, experts] :
       {std::array{0, 2, 3}, {1, 8, 128}, {37, 3, 1}, {700, 4, 40}, {50, 2, 1100}}) {
    const Choices choices(tokens, top_k, experts, top_k % 2 == 0);
    std::vector<std::int32_t> offsets = {0};
    std::vector<std::int32_t> slots(choices.ids.size(), -1);
    std::vector<std::int32_t> positions = slots;
    for (int expert = 0, position = 0; expert < experts; ++expert) {
      for (const std::int32_t slot : choices.slots_of(expert)) {
        slots[position] = slot;
        positions[slot] = position++;
      }
      offsets.push_back(position);
    }
    const Sorting sorting(choices);
    EXPECT_EQ(sorting.offsets.values(), offsets);
    EXPECT_EQ(sorting.slots.values(), slots);
    EXPECT_EQ(sorting.positions.values(), positions);
  }
}

TEST(Experts, IdsMayHave32Bits) {
  const Sorting sorting(Choices(2, 2, 3, false));
  const DeviceArray<std::int32_t> ids({2, 0, -1, 2});
  sort_by_expert(test_device(), {2, 2, ids.data()}, sorting.order);
  EXPECT_EQ(sorting.offsets.values(), (std::vector{0, 1, 1, 3}));
  EXPECT_EQ(sorting.slots.values(), (std::vector{1, 0, 3, -1}));
}

/// Experts of one spec, and a bias for each.
struct Stack {
  std::vector<QuantizedMatrix> weights;
  PackedExperts packed;
  Operand bias;

  Stack(const MatrixSpec& spec, std::int64_t count, DType bias_type)
      : weights(drawn(spec, count)),
        packed(pack(weights, test_device())),
        bias(test_device(), bias_type, count, spec.rows, {1}) {
    bias.write(gaussian(count * spec.rows, 9));
  }

  static std::vector<QuantizedMatrix> drawn(const MatrixSpec& spec, std::int64_t count) {
    std::vector<QuantizedMatrix> all;
    all.reserve(count);
    for (std::int64_t expert = 0; expert < count; ++expert)
      all.push_back(random_matrix(spec, expert + 1));
    return all;
  }
};

/// Holds each expert's rows of D against the reference. `a` and `d` are the problem's, as floats.
void expect_right(const ExpertProblem& problem, const Choices& choices, const Stack& stack,
                  const Operand& a, const Operand& d, Precision precision) {
  const std::vector<float> x = a.values();
  const std::vector<float> y = d.values();
  const std::vector<float> biases = stack.bias.values();
  const std::int64_t k = problem.a.cols;
  const std::int64_t n = problem.b->spec().rows;
  std::int64_t position = 0;
  for (std::int64_t expert = 0; expert < choices.experts; ++expert) {
    const std::int64_t first = position;
    std::vector<float> rows;
    for (const std::int32_t slot : choices.slots_of(expert)) {
      const auto row = x.begin() + ((problem.gather ? slot / choices.top_k : position) * k);
      rows.insert(rows.end(), row, row + k);
      ++position;
    }
    const Epilogue epilogue = {.bias = problem.bias.rows != 0
                                           ? VectorView{&biases[expert * n], DType::f32, n}
                                           : VectorView{},
                               .activation = problem.activation,
                               .gated = problem.gated,
                               .limit = problem.limit};
    const MatrixView result = {y.data() + (first * problem.d.cols), DType::f32, position - first,
                               problem.d.cols};
    const PackedMatrix b = stack.packed[expert];
    EXPECT_LE(compare_with_reference({rows.data(), DType::f32, result.rows, k},
                                     stack.weights[expert], result, epilogue),
              error_bound({problem.a, &b, problem.d, epilogue}, precision))
        << "expert " << expert << " of " << problem.b->spec().format.name() << " on "
        << kernel_name(problem, {precision});
  }
  EXPECT_TRUE(d.is_intact_beyond(position));
}

TEST(Experts, EachPositionMeetsItsExpert) {
  for (const Case& test : sweep_families({.n = 520, .k = 96}, {1, 40})) {
    const bool gather = test.seed % 3 != 0;
    const Choices choices(test.m, 4, 5, test.seed % 2 == 0);
    const Sorting sorting(choices);
    const Stack stack(test.family.spec(test.n, test.k), choices.experts, test.a);
    const Placement placement = {test.seed % 4 == 0 ? 3 : 0, test.seed % 4 == 0};
    Operand a(test_device(), test.a, gather ? test.m : sorting.order.size(), test.k, placement);
    a.write(gaussian(a.view().rows * test.k, test.seed));
    const Operand d(test_device(), test.d, sorting.order.size(), gather ? test.n / 2 : test.n,
                    placement);
    const ExpertProblem problem = {
        a.view(),
        &stack.packed,
        d.view(),
        sorting.order,
        gather,
        test.seed % 5 != 0 ? MatrixView(stack.bias.view()) : MatrixView{},
        gather ? Activation::silu : Activation::none,
        gather};
    matmul(problem, {test.precision});
    expect_right(problem, choices, stack, a, d, test.precision);
  }
}

TEST(Experts, CombiningSumsEachTokensOutputs) {
  const Choices choices(9, 3, 4, true);
  const Sorting sorting(choices);
  const std::vector<std::int32_t> positions = sorting.positions.values();
  for (const DType type : kDTypes) {
    const bool aligned = type == DType::bf16;
    const std::int64_t cols = aligned ? 2104 : 1101;
    const Placement placement = {aligned ? 0 : 1, !aligned};
    // Small integers make every sum exact. What has no position is NaN, and must not be read.
    std::vector<float> rows(positions.size() * cols, NAN);
    std::vector<float> factors(positions.size(), NAN);
    std::vector<float> expected(choices.tokens * cols);
    for (std::size_t slot = 0; slot < positions.size(); ++slot) {
      for (std::int64_t col = 0; positions[slot] >= 0 && col < cols; ++col) {
        factors[slot] = static_cast<float>(slot % 5) - 2;
        const float value = rows[(positions[slot] * cols) + col] =
            static_cast<float>((slot + col) % 17);
        expected[(slot / choices.top_k * cols) + col] += factors[slot] * value;
      }
    }
    Operand outputs(test_device(), type, sorting.order.size(), cols, placement);
    Operand weights(test_device(), type == DType::f16 ? DType::f32 : type, choices.tokens,
                    choices.top_k, {2});
    const Operand y(test_device(), type, choices.tokens, cols, placement);
    outputs.write(rows);
    weights.write(factors);
    combine_experts(test_device(), outputs.view(), sorting.order, weights.view(), y.view());
    EXPECT_EQ(y.values(), expected);
    EXPECT_TRUE(y.is_intact_beyond(choices.tokens));
  }
}

TEST(Experts, TheLayerIsItsStagesAndRepeatsToTheBit) {
  constexpr std::int64_t kHidden = 264;
  constexpr std::int64_t kInner = 288;
  for (const auto& [family, type, tokens] :
       {std::tuple{Family{"mxfp4"}, DType::bf16, 1},
        {Family{"int4-g32-zp"}, DType::f16, 30},
        {Family{"nvfp4", RowFactor::multiplies}, DType::f32, 6}}) {
    const Choices choices(tokens, 4, 4, true);
    const Sorting sorting(choices);
    const Stack gate_up(family.spec(2 * kInner, kHidden), choices.experts, DType::f32);
    const Stack down(family.spec(kHidden, kInner), choices.experts, type);
    Operand x(test_device(), type, tokens, kHidden);
    Operand weights(test_device(), DType::f32, tokens, choices.top_k);
    x.write(gaussian(tokens * kHidden, 1));
    weights.write(gaussian(sorting.order.size(), 2));

    const Operand inner(test_device(), type, sorting.order.size(), kInner);
    const Operand outputs(test_device(), type, sorting.order.size(), kHidden);
    const Operand staged(test_device(), type, tokens, kHidden);
    const ExpertProblem first = {x.view(),
                                 &gate_up.packed,
                                 inner.view(),
                                 sorting.order,
                                 true,
                                 gate_up.bias.view(),
                                 Activation::clamped_swiglu,
                                 true,
                                 1.5F};
    const ExpertProblem second = {inner.view(),  &down.packed, outputs.view(),
                                  sorting.order, false,        down.bias.view()};
    matmul(first);
    matmul(second);
    combine_experts(test_device(), outputs.view(), sorting.order, weights.view(), staged.view());
    expect_right(first, choices, gate_up, x, inner, Precision::exact);
    expect_right(second, choices, down, inner, outputs, Precision::exact);

    Operand y(test_device(), type, tokens, kHidden);
    MixtureOfExperts layer = {
        x.view(),   sorting.routing, weights.view(), &gate_up.packed,  &down.packed,
        y.view(),   first.bias,      second.bias,    first.activation, true,
        first.limit};
    run(layer);
    EXPECT_TRUE(y.bytes() == staged.bytes()) << family;

    BackwardPool pool(5);
    Options options = {.context = {.pool = &pool}};
    const GuardedMemory workspace(test_device(), workspace_size(layer, options), 1);
    options.workspace = workspace.span();
    layer.y = x.view();
    EXPECT_EQ(allocations_of([&] { run(layer, options); }), 0);
    EXPECT_TRUE(x.bytes() == staged.bytes()) << family;
    EXPECT_TRUE(workspace.surroundings_are_intact());
  }
}

}  // namespace
}  // namespace nybble::test
