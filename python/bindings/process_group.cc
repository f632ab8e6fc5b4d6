#include "bindings.h"
#include "cli/command.h"

namespace reshard::python {
namespace {

using namespace nb::literals;

/// A ProcessGroup is copied without the GIL, so it gets a handle that counts no references. The
/// binding's keep_alive keeps the function alive.
ProcessGroup::AllGather all_gather_by(nb::handle function) {
  return [function](const std::string& packet) {
    const nb::gil_scoped_acquire gil;
    std::vector<std::string> packets;
    try {
      const nb::object gathered = function(nb::bytes(packet.data(), packet.size()));
      for (const nb::handle one : gathered) {
        const auto bytes = nb::cast<nb::bytes>(one);
        packets.emplace_back(bytes.c_str(), bytes.size());
      }
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      throw system_failure("another rank was lost: {}", nb::str(error.value()).c_str())
          .with_hint(message("run the job again; with {} it keeps what was written",
                             option::kResume(true)));
    }
    return packets;
  };
}

ProcessGroup::ShareFiles share_files_by(nb::handle exchange) {
  return [exchange]() -> ProcessGroup::ReadFromRank {
    call_python([&] { exchange.attr("start")(); });
    return [exchange](int rank, const std::string& path, int64_t offset, Bytes into) {
      call_python([&] { exchange.attr("read")(rank, to_str(path), offset, memory_view(into)); });
    };
  };
}

}  // namespace

void bind_process_group(nb::module_& module) {
  nb::class_<ProcessGroup>(module, "ProcessGroup")
      .def(nb::init<>())
      .def(
          "__init__",
          [](ProcessGroup* self, int rank, int size, const nb::object& all_gather,
             const nb::object& files) {
            new (self) ProcessGroup(rank, size, all_gather_by(all_gather), share_files_by(files));
          },
          "rank"_a, "size"_a, "all_gather"_a, "files"_a, nb::keep_alive<1, 4>(),
          nb::keep_alive<1, 5>())
      .def("give_up", [](const ProcessGroup& processes, const std::string& reason) {
        processes.give_up({ErrorKind::kUsage, reason});
      });
  module.def("run_command", [](const std::vector<nb::bytes>& words, const ProcessGroup& processes) {
    std::vector<const char*> argv;
    argv.reserve(words.size());
    for (const nb::bytes& word : words) argv.push_back(word.c_str());
    const nb::gil_scoped_release released;
    return cli::run_command(static_cast<int>(argv.size()), argv.data(), processes,
                            open_python_store);
  });
}

}  // namespace reshard::python
