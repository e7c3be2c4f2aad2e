// A group becomes a table of tasks in the workspace, which a kernel fills: from its parameters for
// problems that the host holds, or from the device's memory.

#include "backend/cuda/groups.hpp"

#include <algorithm>
#include <limits>

#include "backend/cuda/fp8_launch.hpp"
#include "backend/cuda/kernel_table.hpp"
#include "backend/cuda/scaled_launch.hpp"
#include "backend/cuda/task_launch.hpp"
#include "backend/problem.hpp"

namespace nybble::cuda {
namespace {

constexpr std::int64_t kMostItems = 1 << 30;  // Blocks count on beyond the last.

/// Where the parts of a group's workspace start. The tasks come first.
struct TableLayout {
  std::int64_t items;
  std::int64_t plain_items;
  std::int64_t tickets;
  std::int64_t scratch;

  explicit TableLayout(std::int64_t count)
      : items(count * std::int64_t{sizeof(Task)}),
        plain_items(items + (count * std::int64_t{sizeof(int)})),
        tickets(plain_items + (count * std::int64_t{sizeof(int)})),
        scratch(round_up(tickets + std::int64_t{sizeof(int)}, Buffer::kAlignment)) {}
};

/// True if tiny members go to the plain kernel, since the plan's would round their weights.
bool leaves_tiny_members(const Plan& plan, const Format& format) {
  return plan.loop != Loop::plain &&
         !decodes_exactly(format, format.group == 0 || format.group > kTinyCols);
}

std::string shared_loop_name(const Pattern& pattern, const Route& route, const Plan& plan) {
  return route.scaled_bits != 0 ? scaled_loop_name(pattern) : plan.name();
}

/// The loop that `Gpu::run` takes.
std::string own_loop_name(const Gpu& gpu, const Problem& problem, const Options& options) {
  if (scaled_route_of(gpu, problem, options)) return scaled_loop_name(Pattern::of(problem));
  if (takes_fp8_loop(gpu.capabilities(), problem, options)) return std::string(kFp8LoopName);
  return gpu.plan_for(problem, options).name();
}

/// The launches of one group, once its members are known to share a pattern and a route.
class GroupLaunch {
 public:
  /// `typical` is the job of an average member, with the longest K.
  GroupLaunch(const Gpu& gpu, const Options& options, const Pattern& pattern, const Route& route,
              const Job& typical, int count, std::int64_t scratch_bytes)
      : gpu_(gpu),
        queue_(gpu.queue(options.context)),
        job_(typical),
        plan_(remembered_choice(gpu.capabilities(), typical)),
        layout_(count),
        workspace_(gpu.workspace(layout_.scratch + scratch_bytes, options)),
        table_{.pattern = pattern,
               .route = route,
               .item = route.scaled_bits != 0 ? kScaledItem : plan_.item(),
               .count = count,
               .tasks = array_at<Task>(workspace_.data, 0),
               .items = array_at<int>(workspace_.data, layout_.items),
               .tickets = array_at<int>(workspace_.data, layout_.tickets)} {}

  [[nodiscard]] std::byte* scratch() const { return workspace_.data + layout_.scratch; }
  [[nodiscard]] ItemShape item() const { return table_.item; }

  void allow_for_tiny_members() {
    if (leaves_tiny_members(plan_, table_.pattern.b.format))
      table_.plain_items = array_at<int>(workspace_.data, layout_.plain_items);
  }

  void tabulate(const Upload& upload, int first, int count) const {
    Tabulating part = table_;
    part.count = count;
    part.tasks += first;
    part.items += first;
    if (part.plain_items != nullptr) part.plain_items += first;
    launch_tabulating(part, upload);
  }

  void tabulate(const DeviceGroup& group, const Member& common, std::int64_t scratch_stride) const {
    Tabulating all = table_;
    all.device_members = group.members;
    all.max_m = static_cast<int>(group.max_m);
    all.max_n = static_cast<int>(group.max_n);
    all.max_k = static_cast<int>(group.max_k);
    all.scratch_stride = scratch_stride;
    launch_tabulating(all, {{common}});
  }

  void run(const Extent& largest, std::int64_t most_items) const {
    const Route& route = table_.route;
    const Tasks tasks{{}, table_.tasks, table_.count};
    launch_before_loop(gpu_, queue_, table_.pattern, route, tasks, largest);
    if (route.scaled_bits != 0) {
      launch_scaled_loop(gpu_, queue_, table_.pattern, route, tasks, table_.items, most_items);
    } else {
      launch_loops(most_items);
    }
    launch_after_loop(gpu_, queue_, table_.pattern, route, tasks, largest);
  }

 private:
  void launch_loops(std::int64_t most_items) const {
    const Route& route = table_.route;
    GroupArguments args{};
    args.tasks = table_.tasks;
    args.items = table_.items;
    args.members = table_.count;
    args.tickets = table_.tickets;
    launch_grouped_loop(gpu_, queue_, plan_, route.type, args, most_items);
    if (table_.plain_items != nullptr) {
      args.items = table_.plain_items;
      launch_grouped_loop(gpu_, queue_, plain_plan(job_), route.type, args, kMostItems);
    }
  }

  void launch_tabulating(const Tabulating& args, const Upload& upload) const {
    queue_.launch(tabulating_entry(),
                  {ceil_div(args.count, kLanes), 1, kLanes, kLanes * sizeof(Task)}, args, upload);
  }

  const Gpu& gpu_;
  Queue queue_;
  Job job_;
  Plan plan_;
  TableLayout layout_;
  Workspace workspace_;
  Tabulating table_;
};

/// The tma loop loads a tile's first stages while it writes the one before. That pays for launches
/// of its own once a product fills the GPU for some tens of microseconds.
bool is_quicker_alone(const Gpu& gpu, const Problem& problem) {
  constexpr double kProducts = 0x1p34;
  return gpu.capabilities().loop == Loop::tma && problem.m() >= 128 &&
         static_cast<double>(problem.m() * problem.n()) * static_cast<double>(problem.k()) >=
             kProducts;
}

/// The problems of a span that have the pattern of its first. It runs those that take the
/// block-scaled loop if it is given that route, and else the others.
class Batch {
 public:
  Batch(const Gpu& gpu, std::span<const Problem> problems, const Options& options,
        const std::optional<Route>& scaled)
      : gpu_(gpu), problems_(problems), options_(options), pattern_(Pattern::of(problems[0])) {
    for_each([&](const Problem& problem) {
      largest_.n = std::max(largest_.n, problem.n());
      largest_.k = std::max(largest_.k, spec_of_b(problem).stored_cols());
    });
    route_ = scaled ? *scaled
                    : choose_route(gpu.capabilities(), pattern_,
                                   {pattern_.b.format, largest_.n, largest_.k}, options.precision);
  }

  /// Which problems go alone depends on M, so there is room for each either way.
  [[nodiscard]] std::size_t workspace_size() const {
    std::size_t alone = 0;
    std::int64_t count = 0;
    std::int64_t scratch = 0;
    for_each([&](const Problem& problem) {
      alone = std::max(alone, gpu_.workspace_size(problem, options_));
      ++count;
      scratch += scratch_of(problem);
    });
    if (count == 1 || !may_share()) return alone;
    return std::max<std::size_t>(alone, TableLayout(count).scratch + scratch);
  }

  void run() const {
    divide([&](const Problem& problem) { gpu_.run(problem, options_); },
           [&](const Shared& shared) { run_together(shared); });
  }

  void add_names(std::vector<std::string>& names) const {
    divide([&](const Problem& problem) { names.push_back(own_loop_name(gpu_, problem, options_)); },
           [&](const Shared& shared) {
             const Plan plan = remembered_choice(gpu_.capabilities(), shared.typical);
             names.push_back(shared_loop_name(pattern_, route_, plan));
             if (shared.has_tiny && leaves_tiny_members(plan, pattern_.b.format))
               names.push_back(plain_plan(shared.typical).name());
           });
  }

 private:
  /// The problems that share their launches.
  struct Shared {
    int count = 0;
    Extent largest;
    Job typical{};
    std::int64_t scratch_bytes = 0;
    bool has_tiny = false;
  };

  /// Visits each problem that goes alone, and then the others as one.
  template <class Alone, class Together>
  void divide(Alone alone, Together together) const {
    int count = 0;
    for_each([&](const Problem& problem) { count += shares(problem) ? 1 : 0; });
    for_each([&](const Problem& problem) {
      if (is_own(problem) && (count < 2 || !shares(problem))) alone(problem);
    });
    if (count >= 2) together(sum_up(count));
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const Problem& problem : problems_) {
      if (Pattern::of(problem) == pattern_) visit(problem);
    }
  }
  template <class Visit>
  void for_each_sharing(Visit visit) const {
    for_each([&](const Problem& problem) {
      if (shares(problem)) visit(problem);
    });
  }

  [[nodiscard]] bool is_own(const Problem& problem) const {
    return problem.m() != 0 &&
           scaled_route_of(gpu_, problem, options_).has_value() == (route_.scaled_bits != 0);
  }
  /// With `batch_invariant`, a problem has the bits that it has alone.
  [[nodiscard]] bool may_share() const { return !pattern_.normalized && !options_.batch_invariant; }
  [[nodiscard]] bool shares(const Problem& problem) const {
    return may_share() && is_own(problem) && !is_quicker_alone(gpu_, problem);
  }
  [[nodiscard]] std::int64_t scratch_of(const Problem& problem) const {
    return TaskScratch(route_, problem.m(), ImageLayout(spec_of_b(problem))).size;
  }

  [[nodiscard]] Shared sum_up(int count) const {
    Shared shared{count, largest_};
    Extent total;
    for_each_sharing([&](const Problem& problem) {
      shared.largest.m = std::max(shared.largest.m, problem.m());
      total.m += problem.m();
      total.n += problem.n();
      shared.scratch_bytes += scratch_of(problem);
      shared.has_tiny |= is_tiny(problem.n(), problem.k());
    });
    shared.typical =
        group_job({pattern_.b.format, ceil_div(total.n, count), shared.largest.k}, route_.type,
                  ceil_div(total.m, count), shared.largest.m, count, options_.batch_invariant);
    return shared;
  }

  void run_together(const Shared& shared) const {
    GroupLaunch launch(gpu_, options_, pattern_, route_, shared.typical, shared.count,
                       shared.scratch_bytes);
    if (shared.has_tiny) launch.allow_for_tiny_members();

    Upload upload{};
    int done = 0;
    std::int64_t items = 0;
    std::byte* scratch = launch.scratch();
    for_each_sharing([&](const Problem& problem) {
      const int index = done++ % Upload::kCapacity;
      upload.members[index] = full_member_of(problem);
      upload.members[index].scratch = scratch;
      scratch += scratch_of(problem);
      items += launch.item().count(problem.m(), problem.n());
      if (index + 1 == Upload::kCapacity || done == shared.count)
        launch.tabulate(upload, done - index - 1, index + 1);
    });
    launch.run(shared.largest, items);
  }

  const Gpu& gpu_;
  std::span<const Problem> problems_;
  const Options& options_;
  Pattern pattern_;
  Extent largest_;  ///< Without M.
  Route route_;
};

template <class Visit>
void for_each_batch(const Gpu& gpu, std::span<const Problem> problems, const Options& options,
                    Visit visit) {
  for (std::size_t i = 0; i < problems.size(); ++i) {
    const Pattern pattern = Pattern::of(problems[i]);
    if (std::ranges::find(problems.first(i), pattern, &Pattern::of) != problems.first(i).end())
      continue;
    const std::span rest = problems.subspan(i);
    visit(Batch(gpu, rest, options, std::nullopt));
    std::optional<Route> scaled;
    for (const Problem& problem : rest) {
      if (!scaled && Pattern::of(problem) == pattern)
        scaled = scaled_route_of(gpu, problem, options);
    }
    if (scaled) visit(Batch(gpu, rest, options, scaled));
  }
}

/// Each member of a `DeviceGroup` has room for the largest sizes.
struct Bounds {
  Pattern pattern;
  MatrixSpec b;
  Route route;
  std::int64_t scratch_stride = 0;

  Bounds(const Gpu& gpu, const DeviceGroup& group, const Options& options)
      : pattern(Pattern::of(group.pattern)),
        b{pattern.b.format, group.max_n, group.max_k},
        route(choose_route(gpu.capabilities(), pattern, b, options.precision)) {
    // The block-scaled loop takes no permutation, and only the device knows if a packed B has one.
    if (pattern.b.scaled)
      route = scaled_route(gpu.capabilities(), pattern, b, group.max_m, false).value_or(route);
    if (!route.packs && !route.prepares && !route.rounds && !route.restages) return;
    const auto side = static_cast<double>(group.max_m + group.max_n + group.max_k);
    require(side * side * static_cast<double>(group.count) < 0x1p60,
            "the group's largest M, N and K are ", group.max_m, ", ", group.max_n, " and ",
            group.max_k,
            "; with block-scaled operands, expected sizes for which a workspace can exist");
    scratch_stride = TaskScratch(route, group.max_m, ImageLayout(b)).size;
  }

  [[nodiscard]] Job job(const DeviceGroup& group, const Options& options) const {
    return group_job(b, route.type, group.max_m, group.max_m, group.count, options.batch_invariant);
  }
};

}  // namespace

std::vector<std::string> group_loop_names(const Gpu& gpu, std::span<const Problem> problems,
                                          const Options& options) {
  std::vector<std::string> names;
  for_each_batch(gpu, problems, options, [&](const Batch& batch) { batch.add_names(names); });
  return names;
}

std::size_t group_workspace_size(const Gpu& gpu, std::span<const Problem> problems,
                                 const Options& options) {
  if (problems.size() == 1) return gpu.workspace_size(problems[0], options);
  std::size_t size = 0;
  for_each_batch(gpu, problems, options,
                 [&](const Batch& batch) { size = std::max(size, batch.workspace_size()); });
  return size;
}

void run_group(const Gpu& gpu, std::span<const Problem> problems, const Options& options) {
  if (problems.size() == 1) return gpu.run(problems[0], options);
  const CurrentDevice current(gpu.index());
  for_each_batch(gpu, problems, options, [](const Batch& batch) { batch.run(); });
}

std::string group_loop_name(const Gpu& gpu, const DeviceGroup& group, const Options& options) {
  const Bounds bounds(gpu, group, options);
  return shared_loop_name(bounds.pattern, bounds.route,
                          remembered_choice(gpu.capabilities(), bounds.job(group, options)));
}

std::size_t group_workspace_size(const Gpu& gpu, const DeviceGroup& group, const Options& options) {
  return TableLayout(group.count).scratch +
         (group.count * Bounds(gpu, group, options).scratch_stride);
}

void run_group(const Gpu& gpu, const DeviceGroup& group, const Options& options) {
  const CurrentDevice current(gpu.index());
  const Bounds bounds(gpu, group, options);
  GroupLaunch launch(gpu, options, bounds.pattern, bounds.route, bounds.job(group, options),
                     static_cast<int>(group.count), group.count * bounds.scratch_stride);
  launch.allow_for_tiny_members();
  Member common = full_member_of(group.pattern);
  common.scratch = launch.scratch();
  launch.tabulate(group, common, bounds.scratch_stride);
  launch.run({group.max_m, group.max_n, group.max_k},
             group.count * std::min(launch.item().count(group.max_m, group.max_n), kMostItems));
}

void launch_grouped_loop(const Gpu& gpu, const Queue& queue, const Plan& plan, DType type,
                         GroupArguments args, std::int64_t items) {
  const Capabilities& limits = gpu.capabilities();
  const int resident = plan.loop == Loop::plain ? kPlainGroupBlocks : resident_blocks(limits, plan);
  // A multiprocessor's blocks. The bulk loop's stay, and take item after item.
  const int each = plan.loop == Loop::bulk ? 1 : kMostWaves * resident;
  args.most_items = static_cast<int>(std::min(items, kMostItems));
  args.item = plan.item();
  args.tiling = plan.tiling;
  args.item_at = plan.shared_bytes - item_bytes(plan.loop);
  queue.launch(gpu.prepared_kernel(plan, type),
               {std::min<std::int64_t>(items, each * limits.multiprocessors), 1, plan.threads,
                plan.shared_bytes},
               args);
}

}  // namespace nybble::cuda
