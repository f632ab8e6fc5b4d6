#include "bindings.h"
#include "compat/modelscope_rank.h"

namespace reshard::python {
namespace {

/// Results cross as the JSON that the command prints, so the two cannot drift apart.
std::string run_request(const Request& request, const ProcessGroup& processes) {
  const Frontend python = frontend();
  std::string json;
  const bool with_tensors = request.get<OtherOptions>().lists_tensors;
  processes.run(
      [&] { json = to_json(request.run(python, processes), python.speller, with_tensors); },
      python.speller);
  return json;
}

std::string write_rank(const Path& checkpoint, const Path& out, int64_t rank, int64_t world_size,
                       const std::map<std::string, Dims>& parameters,
                       const std::map<std::string, Dims>& buffers,
                       const std::map<std::string, std::pair<int64_t, int64_t>>& cuts) {
  LiveRank live{rank, world_size, parameters, buffers};
  for (const auto& [name, cut] : cuts) live.cuts[name] = {cut.first, cut.second};
  const Location source = locate_for_call(checkpoint);
  return to_json(write_modelscope_rank(source, source.context().locate(out), live),
                 frontend().speller);
}

}  // namespace

void bind_jobs(nb::module_& module) {
  module.def("run", run_request, WithoutGil());
  module.def("write_modelscope_rank", write_rank, WithoutGil());
}

}  // namespace reshard::python
