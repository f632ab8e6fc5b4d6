#include "state/scheduler.h"

#include <algorithm>

#include "base/text.h"
#include "containers/torch/file.h"
#include "state/training_step.h"
#include "state/training_tree.h"

namespace reshard {
namespace {

using enum SchedulerKind;

/// A tree has a scheduler as one dict, or as a leaf for each of its fields.
std::optional<Document> field_of(const StateDict& scheduler, std::string_view key) {
  for (const Leaf& leaf : scheduler) {
    if (leaf.tensor() != nullptr) continue;
    if (leaf.path.size() == 1 && leaf.path[0].text == key) return leaf.value();
    if (!leaf.path.empty()) continue;
    const Document whole = leaf.value();
    if (whole.root.is_mapping() && whole.root.find(key))
      return Document{whole.arena, whole.root.at(key)};
  }
  return std::nullopt;
}

std::optional<int64_t> count_in(const StateDict& scheduler, std::string_view key) {
  const std::optional<Document> field = field_of(scheduler, key);
  if (!field || !field->root.is(Value::Kind::kInteger)) return std::nullopt;
  return std::clamp<int64_t>(field->root.integer(), -1, INT64_MAX - 2);
}

int64_t steps_taken(const Checkpoint& checkpoint) {
  const StateDict scheduler = saved_scheduler(checkpoint);
  const std::optional<int64_t> epoch = count_in(scheduler, "last_epoch");
  const std::optional<int64_t> iteration = count_in(scheduler, "last_batch_iteration");
  if (iteration && !epoch) return *iteration + 1;
  // `last_epoch` may count epochs, and under accelerate it advances once for each rank. The run's
  // own counter includes the steps that an overflow skipped, which the optimizer's does not.
  const std::optional<int64_t> run = training_step(checkpoint);
  if (!run || epoch == run) return epoch.value_or(0);
  return std::min({*run, optimizer_step(checkpoint).value_or(*run), INT64_MAX - 2});
}

/// The state of a torch scheduler after `steps` steps. It omits `base_lrs`, so that the job keeps
/// its own. DeepSpeed's schedulers can load it too.
Value torch_state(const Checkpoint& checkpoint, int64_t steps, Arena& arena) {
  const Value lambdas = arena.list();
  const Value rates = arena.list();
  for (const OptimizerGroup& group : checkpoint.optimizer.value().groups) {
    arena.append(lambdas, Value());
    arena.append(rates, arena.retain(group.settings).get("lr"));
  }
  return arena.dict({{"last_epoch", arena.integer(steps)},
                     {"_step_count", arena.integer(steps + 1)},
                     {"_last_lr", rates},
                     {"lr_lambdas", lambdas},
                     {"last_batch_iteration", arena.integer(steps - 1)}});
}

void replace_scheduler(Checkpoint& checkpoint, StateDict scheduler) {
  extract_scheduler(checkpoint.extras);
  std::erase_if(checkpoint.side_files, [](const Location& file) {
    return is_one_of(file.filename(), {"scheduler.bin", "scheduler.pt"});
  });
  for (Leaf& leaf : scheduler) leaf.path.insert(leaf.path.begin(), {"lr_scheduler"});
  checkpoint.extras.insert(checkpoint.extras.begin(), scheduler.begin(), scheduler.end());
}

}  // namespace

StateDict saved_scheduler(const Checkpoint& checkpoint) {
  StateDict others = other_state(checkpoint);
  StateDict scheduler = extract_scheduler(others);
  std::erase_if(scheduler, [](const Leaf& leaf) {
    return leaf.path.empty() && leaf.tensor() == nullptr && leaf.value().root.is_none();
  });
  for (const char* name : {"scheduler.bin", "scheduler.pt"}) {
    const std::optional<Location> path = checkpoint.side_file(name);
    if (!path || !scheduler.empty()) continue;
    const TorchFile file(*path, TorchFile::Root::kAny);
    scheduler = {Leaf::of_value({}, file.keep(file.root()))};
  }
  return scheduler;
}

bool has_field(const StateDict& scheduler, std::string_view key) {
  return field_of(scheduler, key).has_value();
}

SchedulerKind scheduler_kind(const Checkpoint& checkpoint) {
  const StateDict scheduler = saved_scheduler(checkpoint);
  if (scheduler.empty()) {
    const bool has_megatrons = std::ranges::any_of(checkpoint.extras, [](const Leaf& leaf) {
      return !leaf.path.empty() && leaf.path[0].text == "opt_param_scheduler";
    });
    return has_megatrons ? kMegatron : kNone;
  }
  if (field_of(scheduler, "last_epoch")) return kTorch;
  if (count_in(scheduler, "last_batch_iteration")) return kDeepSpeed;
  return field_of(scheduler, "lr_decay_style") || field_of(scheduler, "decay_style") ? kMegatron
                                                                                     : kOther;
}

int64_t last_batch_iteration(const Checkpoint& checkpoint) { return steps_taken(checkpoint) - 1; }

void translate_scheduler(Checkpoint& checkpoint, SchedulerKind target) {
  const SchedulerKind kind = scheduler_kind(checkpoint);
  if (kind == target) return;
  if (kind == kOther || (target != kTorch && target != kDeepSpeed)) {
    throw unsupported(
        "{}: the new job has another kind of scheduler, and there is no translation between them",
        checkpoint.origin.path)
        .with_hint(
            message("give the job the source's scheduler, or pass {}", option::kOptimizer(false)));
  }
  const int64_t steps = steps_taken(checkpoint);
  const auto arena = std::make_shared<Arena>();
  const Value state = target == kTorch
                          ? torch_state(checkpoint, steps, *arena)
                          : arena->dict({{"last_batch_iteration", arena->integer(steps - 1)}});
  replace_scheduler(checkpoint, {Leaf::of_value({}, {arena, state})});
  checkpoint.notes.add(
      formatted("{} goes on after {}, along the curve of the new job's own settings",
                kind == kNone ? "there was no scheduler, so one was added that"
                              : "the scheduler was translated, and",
                counted(steps, "step")));
}

StateDict counted_for_each_rank(StateDict scheduler, int64_t ranks) {
  const bool is_translated = scheduler.size() == 1 && scheduler[0].path.empty() &&
                             has_field(scheduler, "last_batch_iteration") &&
                             !has_field(scheduler, "base_lrs");
  const std::optional<int64_t> steps = count_in(scheduler, "last_epoch");
  if (!is_translated || !steps) return scheduler;
  const auto arena = std::make_shared<Arena>();
  const int64_t count = checked_multiply(*steps, ranks);
  const Value state =
      arena->with(arena->retain(scheduler[0].value()), "last_epoch", arena->integer(count));
  return {Leaf::of_value(
      {}, {arena, arena->with(state, "_step_count", arena->integer(checked_add(count, 1)))})};
}

void follow_new_groups(Checkpoint& checkpoint, size_t old_count, std::span<const size_t> sources) {
  if (scheduler_kind(checkpoint) != kTorch) return;
  const StateDict scheduler = saved_scheduler(checkpoint);
  if (scheduler.size() != 1 || !scheduler[0].path.empty()) {
    throw unsupported(
        "{}: its scheduler is saved in pieces, and cannot follow the new job's groups",
        checkpoint.origin.path)
        .with_hint(
            message("give the job the source's groups, or pass {}", option::kOptimizer(false)));
  }
  const auto arena = std::make_shared<Arena>();
  Value state = arena->retain(scheduler[0].value());
  for (const char* key : {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs"}) {
    const Value old = state.get(key);
    if (!old.is_sequence() || old.items().size() != old_count) continue;
    const Value entries = arena->list();
    for (const size_t source : sources) arena->append(entries, old.at(source));
    state = arena->with(state, key, entries);
  }
  replace_scheduler(checkpoint, {Leaf::of_value({}, {arena, state})});
}

void move_scheduler_into_tree(Checkpoint& checkpoint) {
  replace_scheduler(checkpoint, saved_scheduler(checkpoint));
}

}  // namespace reshard
