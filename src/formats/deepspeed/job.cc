#include "formats/deepspeed/job.h"

#include <algorithm>

#include "base/text.h"
#include "formats/deepspeed/driver.h"
#include "formats/deepspeed/fields.h"
#include "formats/deepspeed/float32.h"
#include "formats/deepspeed/unknown_layout.h"
#include "state/parameters.h"

namespace reshard::deepspeed {
namespace {

constexpr double kDefaultSubGroupSize = 1e9;
/// The ds_version to write if the source has none.
constexpr std::string_view kRelease = "0.20.4";

/// The most common dtype of the trained weights, other than those that `set_apart` accepts.
std::optional<DType> trained_dtype(const Checkpoint& source,
                                   const std::function<bool(const Parameter&)>& set_apart) {
  std::vector<NamedTensor> trained;
  for (const Parameter& one : source.parameters) {
    if (one.weight && (!source.optimizer || !one.optimizer_name.empty()) && !set_apart(one))
      trained.push_back({one.name, *one.weight});
  }
  return main_dtype(trained);
}

/// The most common 16-bit dtype of the trained weights, or float32 if none has 16 bits.
DType narrow_dtype(const Checkpoint& source) {
  return trained_dtype(source, [](const Parameter& one) { return !is_narrow_float(*one.weight); })
      .value_or(DType::kFloat32);
}

/// The dtype that the job runs in, if its config or its save says so.
std::optional<DType> dtype_of_job(const WriteOptions& options) {
  if (options.job_config) return dtype_in_config(*options.job_config);
  if (!follows_like(options)) return std::nullopt;
  const DType narrow = narrow_dtype(*options.like);
  return narrow == DType::kFloat32 ? main_dtype(options.like->weights()) : narrow;
}

DType dtype_of_weights(const Checkpoint& source, const ResumingJob& job, const Settings& model_file,
                       bool is_cast) {
  const DType dtype = trained_dtype(source, [&](const Parameter& one) {
                        return job.float32_parameters.contains(one.name);
                      }).value_or(training_dtype(model_file));
  if (dtype == DType::kFloat64)
    throw unsupported("DeepSpeed does not train in float64")
        .with_hint(message("pass {}", option::kDtype));
  // peft trains its adapters in float32 within a job of 16 bits.
  return dtype == DType::kFloat32 && !is_cast ? training_dtype(model_file) : dtype;
}

bool has_gaps(const Settings& saved) {
  return std::ranges::any_of(items_if_any(saved.get("param_alignment_paddings")), [](Value gaps) {
    return std::ranges::any_of(gaps.dims(), [](int64_t gap) { return gap != 0; });
  });
}

void require_supported(const Checkpoint& source, const Settings& model_file,
                       const WriteOptions& options) {
  if (uses_mics(model_file) && (options.job_config || follows_like(options))) {
    throw unsupported("{}: it sets mics_shard_size, and files for MiCS cannot be written",
                      model_file.where())
        .with_hint("resume with plain stage 3, since DeepSpeed 0.20 has no MiCS");
  }
  if (const std::optional<Error> problem = zenflow_in(model_file);
      problem &&
      (source.optimizer || options.zero.stage == 3 || zero_config(model_file).number("stage") == 3))
    throw Error(*problem);
}

void require_applicable_options(const ResumingJob& job, const WriteOptions& options) {
  if (options.zero.sub_group_size && !job.is_stage3())
    throw usage_error("{} applies only to {}", option::kSubGroupSize, option::kZeroStage(3));
  if (options.zero.round_robin == true && job.is_stage3())
    throw usage_error("{} applies only to {} and 2", option::kRoundRobin(true),
                      option::kZeroStage(1));
  if (job.stages == 1 && options.parallel.stage_layers.size() > 1)
    throw usage_error("{} lists more stages than {} has", option::kStageLayers, option::kPp(1));
  if (job.has_bf16_optimizer && job.dtype != DType::kBFloat16)
    throw usage_error("BF16_Optimizer cannot train in {}", name_of(job.dtype))
        .with_hint(message("pass {}", option::kZeroStage));
}

Document fields_for(const ResumingJob& job, const Settings& model_file, bool is_stage_given) {
  const auto arena = std::make_shared<Arena>();
  arena->retain(model_file.document());
  Value config =
      model_file.get("ds_config").is_mapping() ? model_file.get("ds_config") : arena->dict();
  const auto set = [&](std::string_view section, std::string_view key, Value value) {
    config = arena->with(config, section, arena->with(config.get(section), key, value));
  };
  const Settings zero = zero_config(model_file);
  if (zero.has("mics_shard_size")) {
    config = arena->with(config, "zero_optimization",
                         arena->without(arena->without(zero.document().root, "mics_shard_size"),
                                        "mics_hierarchical_params_gather"));
  }
  if (is_stage_given || !job.has_bf16_optimizer)
    set("zero_optimization", "stage", arena->integer(job.zero_stage));
  if (job.is_stage3())
    set("zero_optimization", "sub_group_size", arena->integer(job.sub_group_size));
  if (job.is_round_robin != zero.is_set("round_robin_gradients"))
    set("zero_optimization", "round_robin_gradients", Arena::boolean(job.is_round_robin));
  if (job.dtype != training_dtype(model_file)) {
    config = arena->without(config, "bfloat16");
    set("bf16", "enabled", Arena::boolean(job.dtype == DType::kBFloat16));
    set("fp16", "enabled", Arena::boolean(job.dtype == DType::kFloat16));
  }
  if (config.get("tensor_parallel").find("autotp_size"))
    set("tensor_parallel", "autotp_size", arena->integer(job.tensor_ranks));
  const Value version =
      model_file.has("ds_version") ? model_file.get("ds_version") : arena->string(kRelease);
  return {arena, arena->dict({{"ds_config", config}, {"ds_version", version}})};
}

}  // namespace

bool follows_like(const WriteOptions& options) {
  return options.like && options.like->origin.format == kDeepSpeedFormat;
}

Settings model_file_of_job(const Checkpoint& source, const WriteOptions& options) {
  Settings model_file = model_file_of(follows_like(options) ? *options.like : source);
  if (!options.job_config) return model_file;
  const auto arena = std::make_shared<Arena>();
  const Value fields = arena->retain(model_file.document());
  return {{arena, arena->with(fields, "ds_config", arena->retain(options.job_config->document()))},
          options.job_config->where()};
}

void add_casts_for_job(Selection& selection, const Checkpoint& source,
                       const WriteOptions& options) {
  if (!selection.dtype) selection.dtype = dtype_of_job(options);
  const std::unordered_set<std::string> kept =
      kept_in_float32(source, options, selection.dtype.value_or(narrow_dtype(source)));
  for (const Parameter& one : source.parameters) {
    if (kept.contains(one.name) && (selection.dtype || is_narrow_float(one.weight.value())))
      selection.dtype_of.push_back({as_glob(one.name), DType::kFloat32});
  }
}

ResumingJob ResumingJob::of(const Checkpoint& source, const WriteOptions& options) {
  const Checkpoint& model = follows_like(options) ? *options.like : source;
  const Settings model_file = model_file_of_job(source, options);
  require_supported(source, model_file, options);
  const Settings saved =
      options.job_config ? Settings({}, "") : template_of(model, kOptimizerTemplate);
  const Settings zero = zero_config(model_file);
  const ZeroOptions& asked = options.zero;
  const Degrees from = source.origin.format == kDeepSpeedFormat ? source.origin.degrees : Degrees();

  ResumingJob job{
      .data_ranks = options.dp,
      .tensor_ranks = options.parallel.tp.value_or(from.tp.value_or(1)),
      .stages = options.parallel.pp.value_or(from.pp.value_or(1)),
      .has_bf16_optimizer =
          !asked.stage &&
          (options.job_config ? picks_bf16_optimizer(*options.job_config)
                              : saved.has("partition_count") && !saved.has("zero_stage")),
      .is_round_robin = asked.round_robin.value_or(zero.is_set("round_robin_gradients")),
      .float32_parameters = kept_in_float32(source, options, narrow_dtype(source)),
      .keeps_model_ranks = !source.model_ranks.empty()};
  job.dtype = dtype_of_weights(source, job, model_file,
                               options.is_cast || (options.job_config && dtype_of_job(options)));
  // The optimizer's files may not have been read, and then only the config tells.
  if (!asked.stage && !saved.has("partition_count") && job.dtype == DType::kBFloat16)
    job.has_bf16_optimizer = picks_bf16_optimizer(model_file.section("ds_config"));
  job.aligns_parameters =
      !job.has_bf16_optimizer && (zero.is_set("parameter_alignment") || has_gaps(saved));
  job.lists_gaps = job.aligns_parameters || saved.has("param_alignment_paddings");
  if (!options.parallel.pp && !options.parallel.stage_layers.empty())
    job.stages = std::ssize(options.parallel.stage_layers);
  job.zero_stage = asked.stage.value_or(
      job.has_bf16_optimizer
          ? 1
          : static_cast<int64_t>(std::clamp(zero.number("stage").value_or(0), 0.0, 3.0)));
  if (job.zero_stage == 0 && source.optimizer) {
    throw usage_error("{}: it was not saved with ZeRO, and each stage has a layout of its own",
                      source.origin.path)
        .with_hint(
            message("pass {}, 2 or 3, as the job's ds_config has it", option::kZeroStage(1)));
  }
  job.sub_group_size = asked.sub_group_size.value_or(static_cast<int64_t>(
      std::clamp(zero.number("sub_group_size").value_or(kDefaultSubGroupSize), 1.0, 1e18)));
  require_applicable_options(job, options);
  const bool knows_round_robin =
      asked.round_robin || options.job_config || model.origin.format == kDeepSpeedFormat;
  if (!knows_round_robin && source.optimizer && !job.is_stage3() && job.data_ranks > 1) {
    throw ambiguous(
        "{}: nothing tells whether the job sets round_robin_gradients, and a wrong guess would "
        "load and scramble the state",
        source.origin.path)
        .with_hint(message("pass {} or {}, or {} with the job's DeepSpeed config",
                           option::kRoundRobin(false), option::kRoundRobin(true), option::kLike));
  }
  job.fields = {fields_for(job, model_file, asked.stage.has_value()), model_file.where()};
  return job;
}

}  // namespace reshard::deepspeed
