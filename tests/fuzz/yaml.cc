// Fuzzes the YAML of a Megatron run, from its text to the model that it describes.
#include "containers/yaml.h"

#include "fuzz/targets.h"
#include "models/megatron/flags.h"
#include "models/megatron/model_args.h"
#include "models/megatron/run_config.h"

namespace reshard {

void fuzz_yaml(std::string_view bytes) {
  const Document document = parse_yaml(bytes);
  is_accepted([&] {
    const std::string written = to_yaml(document.root);
    std::string again;
    require(is_accepted([&] { again = to_yaml(parse_yaml(written).root); }) && again == written,
            "YAML that was written reads back as the same values");
  });
  const std::optional<Document> args = args_from_run_config({document, "input"});
  if (!args) return;
  is_accepted([&] { flags_for({*args, "input"}); });
  architecture_in_args({*args, "input"});
}

}  // namespace reshard
