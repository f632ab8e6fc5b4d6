#include <algorithm>
#include <numeric>
#include <set>

#include "base/text.h"
#include "formats/deepspeed/affine_map.h"
#include "formats/deepspeed/autotp.h"
#include "formats/deepspeed/driver.h"
#include "formats/deepspeed/write/write.h"
#include "models/megatron/args.h"
#include "models/rules/builtin.h"
#include "models/rules/splitter.h"
#include "state/parameters.h"

namespace reshard::deepspeed {
namespace {

/// Assigns parameters to pipeline stages. The user must give each stage's number of layers, since
/// DeepSpeed divides them by a method that the job chooses.
class Stages {
 public:
  Stages(const Checkpoint& whole, int64_t stages, const Dims& counts)
      : whole_(whole), stages_(stages) {
    if (stages == 1) return;
    if (!is_pipeline(model_file_of(whole)))
      throw usage_error("{}: it is not from a DeepSpeed pipeline, so {} does not apply",
                        whole.origin.path, option::kPp);
    int64_t last = 0;
    for (const Parameter& parameter : whole.parameters)
      last = std::max(last, pipeline_layer_of(parameter.name).value_or(0));
    std::inclusive_scan(counts.begin(), counts.end(), std::back_inserter(ends_));
    if (std::ssize(ends_) == stages && ends_.back() > last) return;
    throw ambiguous("{}: the files do not tell which layers each of {} stages gets",
                    whole.origin.path, stages)
        .with_hint(message("pass {} with {} counts, as the job's PipelineModule prints them; "
                           "functions count, so they add up to {} or more",
                           option::kStageLayers, stages, last + 1));
  }

  std::set<int64_t> of(const Parameter& parameter) const {
    if (stages_ == 1) return {0};
    if (!key_in_tied_module(parameter.optimizer_name) || !parameter.master)
      return {stage_of(parameter.name)};
    std::set<int64_t> stages;
    int uses = 0;
    for (const Parameter& layer : whole_.parameters) {
      if (!layer.weight || !layer.master ||
          layer.master->identity() != parameter.master->identity())
        continue;
      stages.insert(stage_of(layer.name));
      ++uses;
    }
    // A head that is called through a forward_fn has no file.
    if (uses < 2) stages.insert(stages_ - 1);
    return stages;
  }

  /// A stage's optimizer has the tied modules first, in the order of their first use there.
  void sort_tied(std::vector<std::string>& members, int64_t stage) const {
    std::map<std::string, int64_t> first_uses;
    for (const Parameter& tied : whole_.parameters) {
      if (!key_in_tied_module(tied.optimizer_name) || !tied.master) continue;
      int64_t& first = first_uses[tied.optimizer_name] = INT64_MAX - 1;
      for (const Parameter& layer : whole_.parameters) {
        if (layer.master && layer.master->identity() == tied.master->identity() &&
            stage_of(layer.name) == stage)
          first = std::min(first, pipeline_layer_of(layer.name).value_or(first));
      }
    }
    std::ranges::stable_sort(members, {}, [&](const std::string& name) {
      return first_uses.contains(name) ? first_uses.at(name) : INT64_MAX;
    });
  }

 private:
  int64_t stage_of(const std::string& name) const {
    return std::ranges::upper_bound(ends_, pipeline_layer_of(name).value_or(0)) - ends_.begin();
  }

  const Checkpoint& whole_;
  int64_t stages_;
  Dims ends_;
};

/// Pads the vocabulary for the new degree and returns its rows, unless the model does not pad it.
std::optional<int64_t> pad_vocabulary(Checkpoint& whole, int64_t tensor_ranks,
                                      const WriteOptions& options) {
  const Settings info = universal_info_of(whole);
  const Settings args = args_of(whole);
  const std::optional<int64_t> multiple = options.vocabulary_multiple
                                              ? options.vocabulary_multiple
                                              : args.count("make_vocab_size_divisible_by");
  const std::optional<int64_t> size = options.vocabulary ? options.vocabulary
                                      : info.has("original_vocab_size")
                                          ? info.count("original_vocab_size")
                                          : vocabulary_in(args);
  if (!multiple && info.count("padded_vocab_size") > size) {
    throw ambiguous(
        "{}: its vocabulary was padded, and the files do not tell how far the new job pads it",
        whole.origin.path)
        .with_hint(
            message("pass {} with the job's make_vocab_size_divisible_by", option::kVocabMultiple));
  }
  if (!multiple) return std::nullopt;
  const Splitter splitter(whole);
  std::optional<int64_t> rows;
  std::map<const void*, Tensor> padded;
  for (Parameter& parameter : whole.parameters) {
    const Rule* rule = splitter.rule_for(parameter);
    if (rule == nullptr || !rule->is_vocabulary || !parameter.weight ||
        parameter.weight->rank() == 0)
      continue;
    rows = round_up(size.value_or(shape_of(parameter)[0]), *multiple * tensor_ranks);
    // Tied names keep sharing their tensors.
    parameter = transformed(parameter, [&](const Tensor& tensor) {
      return padded.emplace(tensor.identity(), *with_rows({.weight = tensor}, *rows).weight)
          .first->second;
    });
  }
  return rows;
}

void set_info(Checkpoint& whole, Value info, const std::shared_ptr<Arena>& arena) {
  const Value fields = arena->retain(model_file_of(whole).document());
  whole.templates[kModelTemplate] = {arena, arena->with(fields, "universal_checkpoint_info", info)};
}

/// Fits universal_checkpoint_info to the new job. AutoTP's maps hold for only one degree, and its
/// releases cut different weights, so a save of the new job is followed if there is one.
void update_affine_maps(Checkpoint& whole, const ResumingJob& job, const WriteOptions& options) {
  const auto arena = std::make_shared<Arena>();
  if (options.like && options.like->origin.degrees.tp == job.tensor_ranks &&
      AutoTp(*options.like).is_used()) {
    set_info(whole, arena->retain(universal_info_of(*options.like).document()), arena);
    if (universal_info_of(whole).has("affine_map")) return;
    whole.rules = options.rules;
    append(whole.rules, join_rules(whole, whole.parameters));
  } else if (whole.origin.degrees.tp != job.tensor_ranks &&
             universal_info_of(whole).has("affine_map")) {
    const std::vector<Rule> rules = join_rules(whole, whole.parameters);
    set_info(whole, AutoTp(whole).info_without_maps(whole.parameters, rules, *arena), arena);
  }
}

/// Cuts each parameter by the user's rule, or else by AutoTP's map, or else by any other rule.
class TensorSplitter {
 public:
  /// `as_saved` has the source's maps. They are used where the job's own files hide a layout.
  TensorSplitter(const Checkpoint& whole, const AutoTp& as_saved, int64_t ranks,
                 std::span<const Rule> users_rules)
      : by_rules_(whole), ranks_(ranks) {
    if (ranks == 1) return;
    const AutoTp autotp(whole);
    for (const Parameter& one : whole.parameters) {
      if (!one.weight || find_rule(users_rules, one.name) != nullptr) continue;
      if (std::optional<AffineMap> map = autotp.map_for(one, shape_of(one), ranks)) {
        maps_.emplace(one.name, std::move(*map));
      } else if (autotp.hides_layout(one)) {
        if (map = as_saved.recorded_map(one); map && map->ranks() == ranks) {
          maps_.emplace(one.name, std::move(*map));
          continue;
        }
        throw ambiguous("{}: nothing tells how AutoTP lays out the fused '{}' on {} ranks",
                        whole.origin.path, one.name, ranks)
            .with_hint(
                message("pass {} with a checkpoint of the new job from DeepSpeed 0.20, or {}",
                        option::kLike, option::kRules));
      }
    }
  }

  void check(const Parameter& parameter, DegreeCheck& degree) const {
    const auto map = maps_.find(parameter.name);
    if (map == maps_.end()) {
      by_rules_.check(parameter, ranks_, degree);
    } else if (map->second.ranks() != ranks_) {
      throw Malformed("the affine_map of '{}' is not for {} ranks", parameter.name, ranks_);
    }
  }

  Parameter share_of(const Parameter& parameter, int64_t rank) {
    if (ranks_ == 1) return parameter;
    const auto map = maps_.find(parameter.name);
    if (map == maps_.end()) return by_rules_.share_of(parameter, rank, ranks_);
    return transformed(parameter, [&](const Tensor& whole) {
      const Tensor shard = reading(formatted("'{}'", parameter.name),
                                   [&] { return map->second.shard_of(whole, rank); });
      return shards_.try_emplace({whole.identity(), shard.shape(), rank}, shard).first->second;
    });
  }

 private:
  Splitter by_rules_;
  int64_t ranks_;
  std::unordered_map<std::string, AffineMap> maps_;
  /// The shards that have been made so far, so that the names of a tied weight get the same one.
  std::map<std::tuple<const void*, Dims, int64_t>, Tensor> shards_;
};

void update_client_state(Checkpoint& whole, const ResumingJob& job,
                         std::optional<int64_t> vocabulary_rows) {
  if (const Settings args = args_of(whole); args.has("tensor_model_parallel_size")) {
    ArgsEditor editor(args.document());
    editor.set_count("tensor_model_parallel_size", job.tensor_ranks);
    editor.set_count("pipeline_model_parallel_size", job.stages);
    if (vocabulary_rows) editor.set_count("padded_vocab_size", vocabulary_rows);
    whole.set_extra("args", editor.finish());
  }
  const Value info = universal_info_of(whole).document().root;
  if (!vocabulary_rows || !info.find("padded_vocab_size")) return;
  const auto arena = std::make_shared<Arena>();
  set_info(whole, arena->with(info, "padded_vocab_size", arena->integer(*vocabulary_rows)), arena);
}

void require_fit(const Checkpoint& whole, const TensorSplitter& splitter, int64_t tensor_ranks) {
  DegreeCheck degree(option::kTp, tensor_ranks);
  for (const Settings& settings : {args_of(whole), json_beside(whole, "config.json")}) {
    for (const char* key : {"num_attention_heads", "num_key_value_heads"}) {
      if (const std::optional<int64_t> heads = settings.count(key))
        degree.must_divide(*heads, formatted("{}, which is {}", key, *heads));
    }
  }
  for (const Parameter& parameter : whole.parameters) splitter.check(parameter, degree);
  degree.finish(whole.origin.path.string());
}

/// The rules that a reader will derive from the output. In a pipeline, it takes a tensor for a
/// parameter only if param_shapes lists it.
std::vector<Rule> rules_when_read(Checkpoint whole, const WriteOptions& options) {
  for (Parameter& parameter : whole.parameters) {
    if (is_pipeline(model_file_of(whole)) && parameter.optimizer_name.empty())
      parameter.kind = Parameter::Kind::kUnknown;
  }
  whole.rules = options.rules;
  append(whole.rules, join_rules(whole, whole.parameters));
  return rules_for(whole, whole.parameters);
}

void keep_own_members(Checkpoint& rank, const Stages& stages, int64_t stage) {
  std::unordered_set<std::string> own;
  for (const Parameter& parameter : rank.parameters) own.insert(parameter.optimizer_name);
  std::vector<OptimizerGroup>& groups = rank.optimizer.value().groups;
  for (OptimizerGroup& group : groups) {
    std::erase_if(group.members, [&](const std::string& name) { return !own.contains(name); });
    stages.sort_tied(group.members, stage);
  }
  std::erase_if(groups, [](const OptimizerGroup& group) { return group.members.empty(); });
}

}  // namespace

std::vector<Checkpoint> split_for(const ResumingJob& job, Checkpoint whole,
                                  const WriteOptions& options, Notes& notes) {
  const Degrees& from = whole.origin.degrees;
  if (whole.origin.format == kDeepSpeedFormat &&
      (from.tp != job.tensor_ranks || from.pp != job.stages) && !whole.extras.empty())
    notes.add("every rank gets the first one's client state, with any RNG state in it");
  std::optional<int64_t> rows;
  if (job.tensor_ranks > 1 || (whole.origin.format == kDeepSpeedFormat && from.tp > 1)) {
    rows = pad_vocabulary(whole, job.tensor_ranks, options);
    update_client_state(whole, job, rows);
  }
  if ((options.vocabulary || options.vocabulary_multiple) && !rows)
    throw usage_error("{} has no effect, since no vocabulary is padded for {}",
                      options.vocabulary ? option::kVocabSize : option::kVocabMultiple,
                      option::kTp);
  const Stages stages(whole, job.stages, options.parallel.stage_layers);
  const AutoTp as_saved(whole);
  update_affine_maps(whole, job, options);
  TensorSplitter splitter(whole, as_saved, job.tensor_ranks, options.rules);
  if (job.tensor_ranks > 1) {
    require_fit(whole, splitter, job.tensor_ranks);
    require_joinable(whole, rules_when_read(whole, options));
  }

  Checkpoint blank = whole;
  blank.parameters.clear();
  std::vector<Checkpoint> ranks(job.stages * job.tensor_ranks, blank);
  for (const Parameter& parameter : whole.parameters) {
    for (const int64_t stage : stages.of(parameter)) {
      for (int64_t part = 0; part < job.tensor_ranks; ++part) {
        ranks[(stage * job.tensor_ranks) + part].parameters.push_back(
            splitter.share_of(parameter, part));
      }
    }
  }
  for (int64_t rank = 0; whole.optimizer && job.stages > 1 && rank < std::ssize(ranks); ++rank)
    keep_own_members(ranks[rank], stages, rank / job.tensor_ranks);
  return ranks;
}

}  // namespace reshard::deepspeed
