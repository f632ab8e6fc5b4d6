#include "base/text.h"
#include "bindings.h"
#include "formats/registry.h"
#include "jobs/diff/diff.h"
#include "options/names.h"

namespace reshard::python {
namespace {

using namespace nb::literals;
using Text = std::optional<std::string>;
using Count = std::optional<int64_t>;
using Texts = std::vector<std::string>;

/// Nothing stays nothing, and text that `parse` does not know is an error.
template <typename Parse>
auto parsed(std::string_view option, const Text& text, const Parse& parse) -> decltype(parse("")) {
  if (!text) return std::nullopt;
  if (auto value = parse(*text)) return value;
  throw usage_error("{} cannot be '{}'", option, *text);
}

void init_settings(JobSettings* self, int threads, bool checksums, const std::string& replicas,
                   bool force, bool sync, bool dry_run, const nb::object& progress, bool verify,
                   bool resume) {
  if (!is_one_of(replicas, {"equal", "first"}))
    throw usage_error("replicas cannot be '{}'", replicas);
  if (threads < 0 || threads > kMostThreads)
    throw usage_error("threads must be from 1 to {}", kMostThreads);
  // Jobs copy their settings without the GIL, so they get a handle; Python keeps it alive.
  const auto on_progress = [callback = nb::handle(progress)](int64_t done_bytes,
                                                             int64_t total_bytes) {
    check_signals();
    const nb::gil_scoped_acquire gil;
    if (!callback.is_none()) callback(done_bytes, total_bytes);
  };
  new (self) JobSettings{threads, checksums, replicas == "first", force,  sync,
                         dry_run, nullptr,   on_progress,         verify, resume};
}

}  // namespace

DType dtype_called(std::string_view name) {
  return *parsed("dtype", std::string(name), parse_dtype);
}

void bind_options(nb::module_& module) {
  nb::class_<SourceOptions>(module, "SourceOptions")
      .def(
          "__init__",
          [](SourceOptions* self, const Text& tag, std::optional<int64_t> model_index,
             const Text& key, const std::optional<fs::path>& shapes,
             const std::optional<fs::path>& rules, Count source_ranks,
             const Text& optimizer_order) {
            new (self)
                SourceOptions{tag.value_or(""),
                              model_index,
                              key.value_or(""),
                              shapes.value_or(""),
                              rules.value_or(""),
                              source_ranks,
                              parsed("optimizer_order", optimizer_order, parse_optimizer_order)
                                  .value_or(OptimizerOrder::kUnknown)};
          },
          "tag"_a = nb::none(), "model_index"_a = nb::none(), "key"_a = nb::none(),
          "shapes"_a = nb::none(), "rules"_a = nb::none(), "source_ranks"_a = nb::none(),
          "optimizer_order"_a = nb::none());

  nb::class_<ModelParallel>(module, "ModelParallel")
      .def(nb::init<Count, Count, Count, Count, Count, std::vector<int64_t>>(), "tp"_a.none(),
           "pp"_a.none(), "vpp"_a.none(), "ep"_a.none(), "etp"_a.none(), "stage_layers"_a);

  nb::class_<ZeroOptions>(module, "ZeroOptions")
      .def(nb::init<Count, Count, std::optional<bool>>(), "stage"_a.none(),
           "sub_group_size"_a.none(), "round_robin"_a.none());

  nb::class_<Selection>(module, "Selection")
      .def(
          "__init__",
          [](Selection* self, const Texts& include, const Texts& exclude, const Texts& prefixes,
             bool keep_wrappers, const Text& dtype,
             const std::vector<std::pair<std::string, std::string>>& dtype_of) {
            new (self) Selection{include, exclude, prefixes, keep_wrappers,
                                 parsed("dtype", dtype, parse_dtype)};
            for (const auto& [glob, name] : dtype_of)
              self->dtype_of.push_back({glob, dtype_called(name)});
          },
          "include"_a, "exclude"_a, "strip_prefix"_a, "keep_wrappers"_a, "dtype"_a.none(),
          "dtype_of"_a);

  nb::class_<JobSettings>(module, "JobSettings")
      .def("__init__", init_settings, "threads"_a, "checksums"_a, "replicas"_a, "force"_a, "sync"_a,
           "dry_run"_a, "progress"_a.none(), "verify"_a = false, "resume"_a = false,
           nb::keep_alive<1, 8>());

  nb::class_<MergeOptions>(module, "MergeOptions")
      .def(
          "__init__",
          [](MergeOptions* self, const SourceOptions& source, const Selection& selection,
             const std::string& part, const Text& format, const Text& max_shard_size) {
            new (self) MergeOptions{source, selection, *parsed("part", part, parse_part),
                                    parsed("format", format, parse_weights_format),
                                    parsed("max_shard_size", max_shard_size, parse_bytes)};
          },
          "source"_a, "selection"_a, "part"_a, "format"_a.none(), "max_shard_size"_a.none());

  nb::class_<DiffOptions>(module, "DiffOptions")
      .def(
          "__init__",
          [](DiffOptions* self, const SourceOptions& a, const SourceOptions& b,
             const Selection& selection, const Text& part, std::optional<double> atol,
             std::optional<double> rtol, Count vocab_size) {
            new (self) DiffOptions{{a, b}, selection, parsed("part", part, parse_part)};
            if (atol || rtol) self->tolerance = {atol.value_or(0), rtol.value_or(0)};
            self->vocab_size = vocab_size;
          },
          "a"_a, "b"_a, "selection"_a, "part"_a.none(), "atol"_a.none(), "rtol"_a.none(),
          "vocab_size"_a.none());

  nb::class_<ConvertOptions>(module, "ConvertOptions")
      .def(
          "__init__",
          [](ConvertOptions* self, const SourceOptions& source, const Selection& selection,
             const Text& to, std::optional<int64_t> dp, bool optimizer,
             const std::optional<fs::path>& like, const Text& max_shard_size,
             const ModelParallel& parallel, const Text& names, Count vocab_size,
             Count vocab_multiple, const ZeroOptions& zero) {
            new (self) ConvertOptions{source,
                                      selection,
                                      parsed("to", to, parse_format),
                                      dp,
                                      optimizer,
                                      like.value_or(""),
                                      parsed("max_shard_size", max_shard_size, parse_bytes),
                                      parallel,
                                      parsed("names", names, parse_layer_names),
                                      vocab_size,
                                      vocab_multiple,
                                      zero};
          },
          "source"_a, "selection"_a, "to"_a.none(), "dp"_a.none(), "optimizer"_a, "like"_a.none(),
          "max_shard_size"_a.none(), "parallel"_a, "names"_a.none(), "vocab_size"_a.none(),
          "vocab_multiple"_a.none(), "zero"_a);
}

}  // namespace reshard::python
