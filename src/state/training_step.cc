#include "state/training_step.h"

#include "base/text.h"
#include "containers/json.h"
#include "engine/read/gather.h"
#include "state/parameters.h"
#include "storage/files.h"

namespace reshard {
namespace {

using MaybeStep = std::optional<int64_t>;

MaybeStep as_step(Value value) {
  return value.is(Value::Kind::kInteger) ? MaybeStep(value.integer()) : std::nullopt;
}

MaybeStep as_step(const Tensor& tensor) {
  if (tensor.numel() != 1 || tensor.problem() != nullptr) return std::nullopt;
  const double number = read_numbers(tensor)[0];
  return number >= 0 && number < 1e18 ? MaybeStep(static_cast<int64_t>(number)) : std::nullopt;
}

MaybeStep from_trainer_state(const Checkpoint& checkpoint) {
  const auto path = checkpoint.side_file("trainer_state.json");
  return path ? as_step(read_json(*path).root.get("global_step")) : std::nullopt;
}

MaybeStep from_extras(const Checkpoint& checkpoint) {
  for (const Leaf& leaf : checkpoint.extras) {
    if (leaf.path.empty() || leaf.path.size() > 2 ||
        !is_one_of(leaf.path.back().text,
                   {"step", "global_step", "global_steps", "iteration", "iter_num"})) {
      continue;
    }
    if (const MaybeStep step =
            leaf.tensor() != nullptr ? as_step(*leaf.tensor()) : as_step(leaf.value().root))
      return step;
  }
  return std::nullopt;
}

MaybeStep from_folder_name(const Checkpoint& checkpoint) {
  constexpr int kLevels = 3;
  Location path = absolute(checkpoint.origin.path).lexically_normal();
  for (int level = 0; level < kLevels; ++level, path = path.parent_path()) {
    for (const char* pattern :
         {"checkpoint-#", "step-#", "step_#", "global_step_#", "global_step#"}) {
      if (const auto numbers = match_numbered(pattern, path.filename())) return numbers->front();
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<int64_t> optimizer_step(const Checkpoint& checkpoint) {
  for (const Parameter& parameter : checkpoint.parameters) {
    if (const std::optional<Tensor> step = find_slot(parameter, "step")) return as_step(*step);
  }
  return std::nullopt;
}

std::optional<int64_t> training_step(const Checkpoint& checkpoint) {
  if (checkpoint.step) return checkpoint.step;
  for (const auto find : {from_trainer_state, from_extras, optimizer_step, from_folder_name}) {
    try {
      if (const MaybeStep step = reading(checkpoint.origin.path, [&] { return find(checkpoint); }))
        return step;
    } catch (const Error&) {
      continue;  // A counter that cannot be read leaves the next one to ask.
    }
  }
  return std::nullopt;
}

}  // namespace reshard
