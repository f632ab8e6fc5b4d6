
#include <algorithm>

#include "state/settings.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

using enum SideFile;

std::set<int64_t> end_tokens_in(const Settings& config) {
  const Value tokens = config.get("eos_token_id");
  std::set<int64_t> numbers;
  for (const Value token : tokens.is_sequence() ? tokens.items() : std::span(&tokens, 1)) {
    if (token.is(Value::Kind::kInteger)) numbers.insert(token.integer());
  }
  return numbers;
}

/// Whether the base's generation config would hide an end token that the run has added.
/// transformers prefers a generation config to config.json.
bool hides_end_token(const Checkpoint& run, const Checkpoint& base) {
  const std::set<int64_t> of_base = end_tokens_in(json_beside(base, "generation_config.json"));
  return !of_base.empty() &&
         !std::ranges::includes(of_base, end_tokens_in(json_beside(run, "config.json")));
}

/// The kinds of side file for which the run needs nothing from the base. Files of one kind override
/// each other, so a mixture would describe neither the run nor the base.
std::set<SideFile> whole_kinds_of(const Checkpoint& run) {
  std::set<SideFile> kinds;
  for (const Location& file : run.side_files) kinds.insert(kind_of_side_file(file.filename()));
  if (json_beside(run, "tokenizer_config.json").has("chat_template")) kinds.insert(kChatTemplate);
  kinds.erase(kModelSettings);
  return kinds;
}

}  // namespace

void fill_side_files(Checkpoint& run, const Checkpoint& base) {
  // Trainers often call their own settings config.json too.
  if (run.side_file("config.json") && base.side_file("config.json") &&
      !json_beside(run, "config.json").has("model_type")) {
    std::erase(run.side_files, run.side_file("config.json"));
    run.notes.add("passed over the run's config.json, which has no model_type");
  }
  const bool has_config = run.side_file("config.json").has_value();
  if (!has_config && !run.config) run.config = base.config;
  const std::set<SideFile> own = whole_kinds_of(run);
  std::vector<std::string> taken;
  const auto take = [&](const Location& file) {
    if (!run.side_file(file.filename()))
      taken.push_back(run.side_files.emplace_back(file).filename());
  };
  for (const Location& file : base.side_files) {
    const SideFile kind = kind_of_side_file(file.filename());
    const bool describes_model =
        kind != kOfFramework && kind != kTrainingState && kind != kPerRank && kind != kUnknown;
    if (!describes_model || own.contains(kind)) continue;
    const bool is_generation_config = file.filename() == "generation_config.json";
    // Apart from the generation config, such files say how the base is quantized. That need not
    // hold for a run with its own config.
    if (kind == kModelSettings && has_config &&
        (!is_generation_config || hides_end_token(run, base)))
      continue;
    take(file);
  }
  std::ranges::for_each(code_named_by(run.side_files, base.side_files), take);
  if (!taken.empty()) run.notes.add_routine("took from " + base.origin.path.string(), taken);
}

}  // namespace reshard
