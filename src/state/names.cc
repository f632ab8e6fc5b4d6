#include "state/names.h"

#include "base/text.h"
#include "state/adapter.h"

namespace reshard {
namespace {

std::string without_parts(std::string_view name, std::initializer_list<std::string_view> unwanted) {
  std::vector<std::string> parts = split(name, '.');
  std::erase_if(parts, [&](const std::string& part) { return is_one_of(part, unwanted); });
  return parts.empty() ? std::string(name) : join(parts, ".");
}

}  // namespace

std::string without_wrappers(std::string_view name) {
  return without_parts(
      name, {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module"});
}

std::string without_adapter_name(std::string_view name) {
  return saved_adapter_name(name).value_or(std::string(name));
}

bool is_flat_buffer(std::string_view name) { return ends_in_component(name, "_flat_param"); }

}  // namespace reshard
