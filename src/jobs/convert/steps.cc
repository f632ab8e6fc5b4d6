#include "jobs/convert/steps.h"

#include <algorithm>

#include "base/text.h"
#include "formats/registry.h"
#include "jobs/locate/read.h"
#include "jobs/output/destination.h"
#include "models/megatron/fsdp.h"
#include "models/rules/builtin.h"
#include "transforms/arithmetic/dequantize.h"
#include "transforms/arithmetic/merge_adapter.h"
#include "transforms/common_form.h"
#include "transforms/respell.h"
#include "transforms/select.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

using Holds = Target::Holds;
using Need = PartsToRead::Need;

void check_options(const ConvertOptions& options, const Target& target) {
  const auto check = [&](OptionName option, bool is_given) {
    const auto takes_it = [&](const Target& one) {
      return std::ranges::count(one.options, option) > 0;
    };
    if (!is_given || takes_it(target)) return;
    std::vector<std::string> names;
    for (const Target& other : all_targets()) {
      if (takes_it(other)) names.emplace_back(other.format.name);
    }
    throw usage_error("{} does not apply to {}", option,
                      option::kTo(std::string(target.format.name)))
        .with_hint("it is for " + join(names, ", "));
  };
  const auto check_count = [&](OptionName option, std::optional<int64_t> given,
                               int64_t most = kMaxWorldSize) {
    if (given && (*given < 1 || *given > most))
      throw usage_error("{} takes a number from 1 to {}, not {}", option, most, *given);
    check(option, given.has_value());
  };
  using namespace option;
  const ModelParallel& parallel = options.parallel;
  check_count(kDp, options.dp);
  check_count(kTp, parallel.tp);
  check_count(kPp, parallel.pp);
  check_count(kVpp, parallel.vpp);
  check_count(kEp, parallel.ep);
  check_count(kEtp, parallel.etp);
  for (const int64_t layers : parallel.stage_layers) check_count(kStageLayers, layers);
  check(kNames, options.names.has_value());
  check_count(kVocabMultiple, options.vocab_multiple);
  check_count(kVocabSize, options.vocab_size, INT32_MAX);
  check(kLike, !options.like.empty() && !options.merge_adapter);
  check(kQuantize, options.quantize.has_value());
  check_count(kZeroStage, options.zero.stage, 3);
  check_count(kSubGroupSize, options.zero.sub_group_size, INT64_MAX / 2);
  check(kRoundRobin, options.zero.round_robin.has_value());
  check(kMaxShardSize, options.max_shard_bytes.has_value());
}

/// Whether the job computes with the weights, and so needs their plain values.
bool needs_plain_weights(const ConvertOptions& options) {
  return options.merge_adapter || options.quantize || dequantizes(options.selection.dtype);
}

Checkpoint with_plain_weights(std::optional<DType> dtype, Checkpoint source) {
  dequantize(source, dequantizes(dtype) ? dtype : std::nullopt);
  return source;
}

bool changes_names(const Selection& selection) {
  return !selection.include.empty() || !selection.exclude.empty() ||
         !selection.strip_prefixes.empty() || !selection.renamings.empty();
}

/// Opens the checkpoint that the output is to be like. Its optimizer tells the groups and the Adam
/// of the new job. With kIfClear, a base whose optimizer is ambiguous can still give its names.
Checkpoint open_base(const Location& path, Need optimizer) {
  try {
    return open_checkpoint(path, {},
                           {.optimizer = optimizer == Need::kNo ? Need::kNo : Need::kYes});
  } catch (const Error& error) {
    if (optimizer != Need::kIfClear || error.kind() != ErrorKind::kAmbiguous) throw;
    return open_checkpoint(path, {}, {.optimizer = Need::kIfClear});
  }
}

/// Whether `path` is a folder with a config or a tokenizer, but no weights.
bool only_describes_model(const Location& path) {
  const Folder folder = is_folder(path) ? Folder::list(path) : Folder();
  const auto is_description = [](const std::string& name) {
    return name == "config.json" || name == "adapter_config.json" || is_of_tokenizer(name);
  };
  return std::ranges::any_of(folder.names, is_description) &&
         std::ranges::none_of(folder.names, is_pointer_name) && detect_all(folder).empty();
}

Checkpoint drop_unwritten_parts(const ConvertOptions& options, const Target& target,
                                Checkpoint source) {
  if (target.format != source.origin.format || !options.like.empty()) undo_megatron_fsdp(source);
  if (source.weights().empty())
    throw not_found("{}: there are no weights in it", source.origin.path);
  if (target.is_export() || !options.with_optimizer || has_blank_optimizer(source))
    source.optimizer.reset();
  if (source.optimizer || target.holds == Holds::kMastersInAnyCase) return source;
  std::erase_if(source.parameters, [](const Parameter& one) { return !one.weight; });
  for (Parameter& parameter : source.parameters) {
    parameter.master.reset();
    parameter.slots.clear();
  }
  return source;
}

/// The user's new names may hide a model from the table, so a job's live names have to come first.
Checkpoint spell_before_renaming(const Target& target, Checkpoint source) {
  const Framework framework = target.format.framework;
  if (framework == Framework::kPyTorch || framework == Framework::kDeepSpeed)
    spell_for_job(source, /*like=*/nullptr, /*was_translated=*/false);
  return source;
}

Checkpoint filter_and_cast(Selection selection, const WriteOptions& options, const Target& target,
                           Checkpoint source) {
  if (!source.model_ranks.empty()) return source;
  // The names that are left may no longer show the model's family.
  if (changes_names(selection))
    source.rules =
        reading(source.origin.path, [&] { return rules_for(source, source.parameters); });
  // A new name has no rule, although the tensor may have had one.
  if (!selection.strip_prefixes.empty() || !selection.renamings.empty())
    source.origin.was_joined_by_rules = false;
  // A job that resumes in the same framework will ask for the names that it saved.
  const FormatInfo& from = source.origin.format;
  selection.keep_wrappers |=
      (from.keeps_wrappers && from.framework == target.format.framework) ||
      (from == target.format && !target.is_export() && from.is_of_accelerate);
  if (target.fit_casts != nullptr) selection = target.fit_casts(selection, source, options);
  const bool keeps_masters = target.holds == Holds::kMastersInAnyCase ||
                             (target.holds == Holds::kMastersWithOptimizer && source.optimizer);
  const CastPolicy policy{
      keeps_masters ? CastPolicy::Kind::kMixedPrecision : CastPolicy::Kind::kWeights,
      options.translation().like, target.has_one_dtype};
  return select_parameters(std::move(source), selection, policy);
}

}  // namespace

Checkpoint apply(std::span<const Transform> transforms, Checkpoint checkpoint) {
  const Location path = checkpoint.origin.path;
  for (const Transform& transform : transforms)
    checkpoint = reading(path, [&] { return transform(std::move(checkpoint)); });
  return checkpoint;
}

const Target& target_for(const ConvertOptions& options, const FormatInfo& source,
                         const Location& path) {
  for (const Target& target : all_targets()) {
    if (options.to ? target.id != options.to : target.format != source) continue;
    check_options(options, target);
    return target;
  }
  throw usage_error("{}: its format is not one that can be written", path)
      .with_hint(message("pass {} with one of {}", option::kTo, join(target_names(), ", ")));
}

OutputPlace place_for(const Location& out, const ConvertOptions& options) {
  const auto target = std::ranges::find(all_targets(), options.to, &Target::id);
  if (target == all_targets().end() || !target->is_one_file || !names_torch_file(out)) return {out};
  return {parent_of(out), out.filename()};
}

PartsToRead parts_to_read(const ConvertOptions& options, const Target& target) {
  PartsToRead parts;
  if (options.with_optimizer && !target.is_export()) parts.optimizer = Need::kYes;
  const bool keeps_all = !changes_names(options.selection) && !asks_for_cast(options.selection) &&
                         !options.merge_adapter && options.like.empty() &&
                         options.parallel.stage_layers.empty() && !options.vocab_size &&
                         !options.vocab_multiple;
  if (target.keeps_model_ranks && keeps_all)
    parts.kept_degrees = {.tp = options.parallel.tp, .pp = options.parallel.pp};
  return parts;
}

WriteOptions write_options_for(const Checkpoint& source, const ConvertOptions& options,
                               const Target& target) {
  Context& context = source.origin.path.context();
  WriteOptions result{
      .dp = options.dp.value_or(source.origin.degrees.dp.value_or(source.origin.ranks)),
      .with_training_state = options.with_optimizer,
      .max_shard_bytes = options.max_shard_bytes,
      .rules = read_options(context, options.source, {}).rules.rules,
      .parallel = options.parallel,
      .names = options.names,
      .vocabulary = options.vocab_size,
      .vocabulary_multiple = options.vocab_multiple,
      .zero = options.zero,
      .is_cast = options.selection.dtype.has_value()};
  const Location like = context.locate(options.like);
  const bool keeps_optimizer =
      source.optimizer && options.with_optimizer && !has_blank_optimizer(source);
  if (target.read_job_config != nullptr && lowercase(like.extension()) == ".json") {
    result.job_config = target.read_job_config(like);
  } else if (target.read_job_config == nullptr && only_describes_model(like)) {
    result.like = {.side_files = side_files_in(like), .origin = {.path = like}};
  } else if (!like.empty()) {
    result.like = open_base(like, keeps_optimizer ? target.like_optimizer : Need::kNo);
  }
  // A plain run may have started from a quantized base, whose config does not describe it.
  const bool has_quantized_base =
      result.like && target.is_export() && is_quantized(*result.like) && !is_quantized(source);
  if (result.like && (needs_plain_weights(options) || has_quantized_base))
    result.like = with_plain_weights(options.selection.dtype, std::move(*result.like));
  return result;
}

WriteOptions options_for_writer(const Checkpoint& source, const ConvertOptions& options,
                                const Target& target, WriteOptions all) {
  const bool is_only_base = options.merge_adapter && lacks_base(source) && !target.is_export();
  if (is_only_base || options.quantize) all.like.reset();
  if (options.quantize) all.vocabulary.reset();
  return all;
}

std::vector<Transform> transforms_for(const ConvertOptions& options,
                                      const WriteOptions& write_options, const Target& target) {
  std::vector<Transform> transforms{
      std::bind_front(drop_unwritten_parts, std::cref(options), std::cref(target))};
  if (needs_plain_weights(options))
    transforms.emplace_back(std::bind_front(with_plain_weights, options.selection.dtype));
  if (options.merge_adapter)
    transforms.emplace_back(std::bind_front(merge_adapter, write_options.translation().like));
  if (target.is_export() && write_options.like)
    transforms.emplace_back(
        std::bind_front(add_unloaded_tensors, std::cref(*write_options.like), options.selection));
  if (!options.selection.renamings.empty() && !target.is_export())
    transforms.emplace_back(std::bind_front(spell_before_renaming, std::cref(target)));
  transforms.emplace_back(std::bind_front(filter_and_cast, options.selection,
                                          std::cref(write_options), std::cref(target)));
  if (options.quantize)
    transforms.emplace_back(std::bind_front(target.quantize, std::cref(write_options)));
  return transforms;
}

}  // namespace reshard
