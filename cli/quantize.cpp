#include <chrono>
#include <csignal>
#include <iostream>
#include <map>

#include "commands.hpp"

namespace nybble::cli {
namespace {

volatile std::sig_atomic_t received_signal = 0;

/// Unwinds the job, which then removes what it has written.
struct Interrupted : std::exception {};

void note_signals() {
  const auto note = [](int number) { received_signal = number; };
  for (const int number : {
           SIGINT,
           SIGTERM,
#ifdef SIGHUP
           SIGHUP,
#endif
       }) {
    if (std::signal(number, note) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

/// A line on stderr for the first tensor, the last, and about one in each second between.
class ProgressLines {
 public:
  void operator()(const QuantizeProgress& progress) {
    if (received_signal != 0) throw Interrupted();
    const Clock::time_point now = Clock::now();
    if (now < next_ && progress.done < progress.total) return;
    next_ = now + std::chrono::seconds(1);
    std::cerr << 100 * progress.done / progress.total << "%  " << printable(progress.tensor)
              << '\n';
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point next_;
};

void print_summary(const QuantizeReport& report, const QuantizeArguments& arguments) {
  std::map<std::pair<std::string, std::string>, std::vector<std::string_view>> names_by_outcome;
  for (const auto& [name, format, note] : report.layers) {
    names_by_outcome[{format ? format->name() : "float", note}].push_back(name);
  }
  for (const auto& [outcome, names] : names_by_outcome) {
    const auto& [format, note] = outcome;
    std::string text =
        names.size() == 1 ? std::string(names.front()) : std::to_string(names.size()) + " layers";
    if (!note.empty()) text += " (" + note + ")";
    print_labelled(format, printable(text));
  }
  for (const std::string& name : report.left_out)
    print_labelled("left out", printable(name) + "/ (it holds weights, or links to folders)");
  const auto megabytes = [](std::int64_t bytes) {
    return text_of({{"size", static_cast<double>(bytes) / 1e6}}, "size", Style::number) + " MB";
  };
  print_labelled("wrote", printable(arguments.destination) + ": " + megabytes(report.result_bytes) +
                              ", from " + megabytes(report.source_bytes));
}

void print_report(const QuantizeReport& report, const QuantizeArguments& arguments) {
  if (!arguments.json) {
    print_summary(report, arguments);
    return;
  }
  std::vector<Record> layers;
  layers.reserve(report.layers.size());
  for (const auto& [name, format, note] : report.layers) {
    layers.push_back(
        {{"name", name}, {"format", format ? Value(format->name()) : Value()}, {"note", note}});
  }
  std::vector<Record> left_out;
  left_out.reserve(report.left_out.size());
  for (const std::string& name : report.left_out) left_out.push_back({{"name", name}});
  print_json({{"destination", arguments.destination},
              {"source_bytes", report.source_bytes},
              {"result_bytes", report.result_bytes}},
             {{"layers", layers}, {"left_out", left_out}});
}

}  // namespace

bool run_quantize(const QuantizeArguments& arguments) {
  QuantizeCheckpointOptions options = arguments.options;
  options.progress = ProgressLines();
  note_signals();
  try {
    print_report(quantize_checkpoint(arguments.source, arguments.destination,
                                     Format::parse(arguments.format), options),
                 arguments);
    return true;
  } catch (const Interrupted&) {
    std::cerr << "nybble: interrupted; nothing was written\n";
    std::signal(received_signal, SIG_DFL);
    std::raise(received_signal);
    return false;
  }
}

}  // namespace nybble::cli
