#include <algorithm>

#include "base/text.h"
#include "containers/torch/file.h"
#include "containers/torch/save.h"
#include "formats/deepspeed/write/write.h"
#include "state/scheduler.h"
#include "state/training_step.h"
#include "state/training_tree.h"

namespace reshard::deepspeed {
namespace {

/// Takes the entries for empty groups out of a scheduler's lists, since DeepSpeed drops those
/// groups. `value` is the whole scheduler, or its field `key`.
Value without_empty_groups(std::string_view key, Value value, const Checkpoint& source,
                           Arena& arena) {
  const std::initializer_list<std::string_view> lists{"base_lrs", "_last_lr", "lr_lambdas",
                                                      "min_lrs"};
  if (value.is_mapping()) {
    Value edited = value;
    for (const std::string_view list : lists) {
      if (const std::optional<Value> own = value.find(list))
        edited = arena.with(edited, list, without_empty_groups(list, *own, source, arena));
    }
    return edited;
  }
  if (!source.optimizer || !is_one_of(key, lists) || !value.is_sequence() ||
      value.items().size() != source.optimizer->groups.size())
    return value;
  const Value kept = arena.list();
  for (size_t i = 0; i < value.items().size(); ++i) {
    if (!source.optimizer->groups[i].members.empty()) arena.append(kept, value.at(i));
  }
  return kept;
}

void set_field(StateDict& scheduler, const std::string& key, Value value,
               const std::shared_ptr<Arena>& arena) {
  if (scheduler[0].path.empty()) {
    const Value whole = arena->retain(scheduler[0].value());
    scheduler[0] = Leaf::of_value({}, {arena, arena->with(whole, key, value)});
    return;
  }
  std::erase_if(scheduler, [&](const Leaf& leaf) { return dotted(leaf.path) == key; });
  scheduler.push_back(Leaf::of_value({{key}}, {arena, value}));
}

}  // namespace

void fit_scheduler_file(const Checkpoint& source, Plan& plan) {
  const auto output = std::ranges::find(plan.outputs, "scheduler.pt", &Output::name);
  const auto is_empty = [](const OptimizerGroup& group) { return group.members.empty(); };
  if (output == plan.outputs.end() || !source.optimizer ||
      std::ranges::none_of(source.optimizer->groups, is_empty))
    return;
  const TorchFile file(source.side_file(output->name).value(), TorchFile::Root::kAny);
  TorchSaver saver;
  const Value saved = saver.arena().retain(file.keep(file.root()));
  *output = Output::of(output->name,
                       saver.lay_out(without_empty_groups("", saved, source, saver.arena())));
  output->original = file.path();
}

void add_scheduler_file(const Checkpoint& source, const Checkpoint& model,
                        const WriteOptions& options, Plan& plan) {
  const bool is_for_trainer = source.side_file("trainer_state.json") ||
                              (options.like && options.like->side_file("scheduler.pt"));
  if (!is_for_trainer || !source.optimizer || source.side_file("scheduler.pt") ||
      scheduler_kind(model) != SchedulerKind::kTorch)
    return;
  TorchSaver saver;
  plan.outputs.push_back(
      Output::of("scheduler.pt", saver.lay_out(saver.tree_of(saved_scheduler(model)))));
}

void convert_client_state(Checkpoint& model, const WriteOptions& options) {
  const auto arena = std::make_shared<Arena>();
  const int64_t steps = training_step(model).value_or(0);
  StateDict scheduler = saved_scheduler(model);
  // Add the counter that DeepSpeed's own schedulers read, unless a save of the job shows that it
  // has none of those. Even then, a counter from an earlier conversion must be brought up to date.
  const bool is_job_known = follows_like(options);
  if (scheduler_kind(model) == SchedulerKind::kTorch &&
      (!is_job_known || has_field(scheduler, "last_batch_iteration")))
    set_field(scheduler, "last_batch_iteration", arena->integer(last_batch_iteration(model)),
              arena);
  model.extras = other_state(model);
  extract_scheduler(model.extras);
  std::erase_if(model.extras, [](const Leaf& leaf) {
    return is_layout_key(leaf.path[0].text) || leaf.path[0].kind != Key::Kind::kString;
  });
  for (Leaf& leaf : scheduler) {
    if (leaf.tensor() == nullptr) {
      const Value fitted =
          without_empty_groups(dotted(leaf.path), arena->retain(leaf.value()), model, *arena);
      leaf = Leaf::of_value(leaf.path, {arena, fitted});
    }
    leaf.path.insert(leaf.path.begin(), {"lr_scheduler"});
    model.extras.push_back(std::move(leaf));
  }
  model.set_extra("global_steps", {arena, arena->integer(steps)});
}

}  // namespace reshard::deepspeed
