#include "state/names.h"

#include "base/text.h"
#include "state/adapter.h"

namespace reshard {

std::string without_wrappers(std::string_view name) {
  if (!contains(name, "_mod")) return std::string(name);
  std::vector<std::string> parts = split(name, '.');
  std::erase_if(parts, [](const std::string& part) {
    return is_one_of(
        part, {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module"});
  });
  return parts.empty() ? std::string(name) : join(parts, ".");
}

std::string plain_name(std::string_view name) {
  constexpr std::string_view kPrefix = "module.";
  const std::string unwrapped = without_wrappers(name);
  size_t start = 0;
  while (std::string_view(unwrapped).substr(start).starts_with(kPrefix)) start += kPrefix.size();
  return unwrapped.substr(start);
}

std::string without_adapter_name(std::string_view name) {
  return saved_adapter_name(name).value_or(std::string(name));
}

bool is_flat_buffer(std::string_view name) { return ends_in_component(name, "_flat_param"); }

}  // namespace reshard
