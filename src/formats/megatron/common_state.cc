#include "formats/megatron/common_state.h"

#include <algorithm>
#include <bit>

#include "base/text.h"
#include "containers/torch/save.h"
#include "formats/driver.h"
#include "models/megatron/args.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

std::optional<int64_t> iteration_of(const Checkpoint& checkpoint) {
  const bool is_numbered =
      continues_megatron_run(checkpoint) && checkpoint.origin.path.filename() != "release";
  return is_numbered && checkpoint.step > 0 ? checkpoint.step : std::nullopt;
}

bool is_of_one_rank(std::string_view key) {
  return contains(key, "rng") || key.starts_with("rerun_state");
}

}  // namespace

double checkpoint_version_of(const Checkpoint& checkpoint) {
  const std::optional<Document> version = checkpoint.extra("checkpoint_version");
  return version ? version->root.real() : 0;
}

void add_common_state(Checkpoint& checkpoint, const Document& saved) {
  for (const auto& [key, value] : saved.root.pairs()) {
    if (!key.is(Value::Kind::kString) ||
        is_one_of(key.text(), {"model", "optimizer", kTensorRanksKey}) ||
        match_numbered("model#", key.text())) {
      continue;
    }
    checkpoint.set_extra(key.text(), {saved.arena, value});
    if (key.is_string("iteration") && value.is(Value::Kind::kInteger))
      checkpoint.step = value.integer();
  }
  if (!saved.root.find("checkpoint_version")) {
    const auto arena = std::make_shared<Arena>();
    checkpoint.set_extra("checkpoint_version", {arena, arena->integer(0)});
  }
}

Document common_state(const Checkpoint& checkpoint, const WriteOptions& options,
                      WritePlan& result) {
  const auto arena = std::make_shared<Arena>();
  const Value root = arena->dict();
  const bool is_same_run = continues_megatron_run(checkpoint);
  StateDict left_out;
  for (const Leaf& leaf : checkpoint.extras) {
    if (leaf.path.empty()) continue;
    const std::string& key = leaf.path[0].text;
    if (is_one_of(key, {"grad_scaler", "content_metadata", kModuleStates})) continue;
    const bool is_kept = is_one_of(key, {"args", "checkpoint_version"}) ||
                         (is_same_run && !is_of_one_rank(key) &&
                          (options.with_training_state || !contains(key, "scheduler")));
    if (is_kept && leaf.path.size() == 1 && leaf.tensor() == nullptr) {
      arena->insert(root, key, arena->retain(leaf.value()));
    } else {
      left_out.push_back(leaf);
    }
  }
  // --use-checkpoint-args reads the iteration even from a "release" folder.
  if (!root.find("iteration"))
    arena->insert(root, "iteration", arena->integer(iteration_of(checkpoint).value_or(0)));
  result.notes.list("left out", top_keys(left_out));
  if (iteration_of(checkpoint)) {
    result.notes.add(formatted("RNG state belongs to the old ranks: resume with --no-load-rng{}",
                               checkpoint.optimizer ? "" : " and --no-load-optim"));
  }
  return {arena, root};
}

std::string iteration_folder(const Checkpoint& checkpoint) {
  const std::optional<int64_t> iteration = iteration_of(checkpoint);
  return iteration ? formatted("iter_{:07}", *iteration) : "release";
}

void add_model_files(const Checkpoint& checkpoint, WritePlan& result) {
  std::vector<Output> copies;
  for (const Location& file : checkpoint.side_files) {
    const SideFile kind = kind_of_side_file(file.filename());
    if (is_of_tokenizer(file.filename()) || kind == SideFile::kConfig ||
        kind == SideFile::kModelSettings)
      copies.push_back(carried_copy_of(checkpoint, file));
  }
  add_dependents(checkpoint, copies);
  std::vector<Location> used;
  std::ranges::transform(copies, std::back_inserter(used), &Output::original);
  append(result.plan.outputs, std::move(copies));
  result.notes.list("left out the files beside it", names_left_behind(checkpoint, used));
}

Output train_state_file(const Checkpoint& checkpoint, const Path& name) {
  const Settings args = args_of(checkpoint);
  const int64_t step = iteration_of(checkpoint).value_or(0);
  const auto scalar = [](DType dtype, auto number) {
    const auto bytes = std::bit_cast<std::array<char, sizeof(number)>>(number);
    return Tensor::literal(dtype, {}, {bytes.begin(), bytes.end()});
  };
  std::vector<NamedTensor> state{{"step", scalar(DType::kInt64, step)}};
  for (const char* key :
       {"consumed_train_samples", "skipped_train_samples", "consumed_valid_samples"})
    state.push_back(
        {key, scalar(DType::kInt64, step > 0 && args.has(key) ? args.get(key).integer() : 0)});
  const Value operations =
      checkpoint.extra("num_floating_point_operations_so_far").value_or(Document()).root;
  const bool is_counted =
      operations.is(Value::Kind::kFloat) || operations.is(Value::Kind::kInteger);
  state.push_back({"floating_point_operations_so_far",
                   scalar(DType::kFloat64, step > 0 && is_counted ? operations.real() : 0.0)});
  for (const char* key : {"do_train", "do_valid", "do_test"})
    state.push_back({key, scalar(DType::kBool, args.is_set(key))});
  return Output::of(name, lay_out_torch_save(state));
}

void finish_run_folder(const Checkpoint& checkpoint, WritePlan& result) {
  add_model_files(checkpoint, result);
  const std::optional<int64_t> iteration = iteration_of(checkpoint);
  for (const Location& file : checkpoint.origin.unread_files) {
    if (file.filename() == kRunConfigName) {
      result.notes.add(
          formatted("left out {}, which describes the old ranks; args describe the new ones",
                    kRunConfigName));
    } else if (file.filename() == kTrainStateName && iteration &&
               checkpoint.templates.contains(kTrainStateName)) {
      Output& copy = result.plan.outputs.emplace_back(copy_of(file));
      copy.name = Path(iteration_folder(checkpoint)) / kTrainStateName;
    }
  }
  // A run of another framework that joins a job with such a file needs one of its own.
  if (checkpoint.origin.format.framework != Framework::kMegatron &&
      checkpoint.templates.contains(kTrainStateName))
    result.plan.outputs.push_back(
        train_state_file(checkpoint, Path(iteration_folder(checkpoint)) / kTrainStateName));
  result.plan.outputs.push_back(
      Output::of_text(kTrackerName, iteration ? std::to_string(*iteration) : "release"));
}

}  // namespace reshard
