// The native half of the Python package. Each function binds one area, and holds no logic.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "options/request.h"
#include "reshard/options.h"

namespace reshard::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_options(nb::module_& module);
void bind_process_group(nb::module_& module);
void bind_jobs(nb::module_& module);
void bind_tensors(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_files(nb::module_& module);
void bind_deepspeed(nb::module_& module);

/// Spells options as keywords, and has Ctrl-C throw in code that runs without the GIL.
Frontend frontend();
/// Locates a path in a new context, which lasts for one call from Python.
Location locate_for_call(const Path& path, int threads = 0);

/// Converts text to a Python string. Bytes that are not UTF-8 become surrogates, as in os.fsdecode.
nb::str to_str(std::string_view text);

/// A view of memory that Python must not keep beyond the call that gets it.
nb::object memory_view(Bytes bytes);
/// Makes a call with the GIL, from any thread. An exception in Python becomes an Error.
void call_python(const std::function<void()>& call);
/// The StoreOpener for s3://, gs://, az:// and hf://.
std::shared_ptr<Store> open_python_store(const std::string& url, std::shared_ptr<Store> known,
                                         const RemoteBudget& budget);

DType dtype_called(std::string_view name);

}  // namespace reshard::python
