#include "bindings.h"
#include "options/table.h"

namespace reshard::python {
namespace {

using Texts = std::vector<std::pair<std::string, nb::bytes>>;

/// Each option as its name, its type, its choices and, for a flag, its default.
nb::list describe_options(Verb verb) {
  nb::list rows;
  for (const OptionRow& row : options_of(verb))
    rows.append(nb::make_tuple(row.name, row.value.type, row.value.choices, row.value.usual_flag));
  return rows;
}

void init_request(Request* self, Verb verb, const std::vector<Path>& paths, const Texts& texts,
                  const nb::object& progress) {
  Request request;
  request.verb = verb;
  request.set_paths(mapped(paths, [](const Path& path) { return path.string(); }));
  for (const OptionRow& row : options_of(verb)) {
    for (const auto& [name, text] : texts) {
      if (name == row.name) row.set(request, {text.c_str(), text.size()});
    }
  }
  // Jobs copy their settings without the GIL, so they get a handle. Python keeps it alive.
  request.get<JobSettings>().on_progress = [callback = nb::handle(progress)](int64_t done_bytes,
                                                                             int64_t total_bytes) {
    if (callback.is_none()) return;
    const nb::gil_scoped_acquire gil;
    callback(done_bytes, total_bytes);
  };
  new (self) Request(std::move(request));
}

}  // namespace

DType dtype_called(std::string_view name) {
  if (const std::optional<DType> dtype = parse_dtype(name)) return *dtype;
  throw usage_error("dtype cannot be '{}'", name);
}

void bind_options(nb::module_& module) {
  nb::enum_<Verb>(module, "Verb")
      .value("MERGE", Verb::kMerge)
      .value("CONVERT", Verb::kConvert)
      .value("AVERAGE", Verb::kAverage)
      .value("INSPECT", Verb::kInspect)
      .value("VERIFY", Verb::kVerify)
      .value("DIFF", Verb::kDiff)
      .value("MERGE_WEIGHTS", Verb::kMergeWeights)
      .value("OPEN", Verb::kOpen);
  using Type = OptionValue::Type;
  nb::enum_<Type>(module, "OptionType")
      .value("FLAG", Type::kFlag)
      .value("COUNT", Type::kCount)
      .value("COUNTS", Type::kCounts)
      .value("NUMBER", Type::kNumber)
      .value("NUMBERS", Type::kNumbers)
      .value("SIZE", Type::kSize)
      .value("TEXT", Type::kText)
      .value("TEXTS", Type::kTexts)
      .value("PATH", Type::kPath)
      .value("CHOICE", Type::kChoice)
      .value("DTYPE", Type::kDType)
      .value("DTYPES", Type::kDTypes)
      .value("RENAMINGS", Type::kRenamings);
  module.def("options_of", describe_options);
  nb::class_<Request>(module, "Request")
      .def("__init__", init_request, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::keep_alive<1, 5>());
}

}  // namespace reshard::python
