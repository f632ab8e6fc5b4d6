#include "bindings.h"
#include "jobs/report_json.h"

namespace reshard::python {
namespace {

void raise(const Error& error) {
  const nb::object made = nb::module_::import_("reshard._errors")
                              .attr("from_native")(to_str(error.what()), to_json(error));
  PyErr_SetObject(made.type().ptr(), made.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    raise(error);
  } catch (const Malformed& problem) {
    raise({ErrorKind::kDamaged, problem.what()});
  } catch (const fs::filesystem_error& problem) {
    raise({ErrorKind::kSystem, problem.what()});
  }
}

}  // namespace

void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::str to_str(std::string_view text) {
  return nb::str(nb::bytes(text.data(), text.size()).attr("decode")("utf-8", "surrogateescape"));
}

}  // namespace reshard::python

NB_MODULE(_core, module) {
  using namespace reshard::python;
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("__version__") = RESHARD_VERSION;
  bind_options(module);
  bind_process_group(module);
  bind_jobs(module);
  bind_tensors(module);
  bind_checkpoint(module);
  bind_files(module);
  bind_deepspeed(module);
}
