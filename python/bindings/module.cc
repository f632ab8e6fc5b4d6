#include "bindings.h"
#include "containers/json.h"
#include "storage/local_store.h"

namespace reshard::python {
namespace {

/// A Python literal. JSON's strings are that too.
std::string literal_of(const std::string& text) {
  Arena arena;
  return to_json(arena.string(text), JsonStyle::kCompact);
}

std::string spell_as_keyword(const Option& option) {
  const Option::Value& value = option.value;
  std::string literal;
  if (const auto* flag = std::get_if<bool>(&value)) literal = *flag ? "True" : "False";
  if (const auto* count = std::get_if<int64_t>(&value)) literal = std::to_string(*count);
  if (const auto* text = std::get_if<std::string>(&value)) literal = literal_of(*text);
  if (const auto* pair = std::get_if<std::pair<std::string, std::string>>(&value))
    literal = formatted("{{{}: {}}}", literal_of(pair->first), literal_of(pair->second));
  if (const auto* texts = std::get_if<std::vector<std::string>>(&value)) {
    for (const std::string& text : *texts)
      literal += (literal.empty() ? "" : ", ") + literal_of(text);
    literal = "[" + literal + "]";
  }
  return option.name + "=" + literal;
}

void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void raise(const Error& unspelled) {
  const Error error = unspelled.spelled(spell_as_keyword);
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
  }
}

}  // namespace

Frontend frontend() { return {spell_as_keyword, check_signals, open_python_store}; }

Location locate_for_call(const Path& path, int threads) {
  return make_context({.threads = threads}, frontend())->locate(path);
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
