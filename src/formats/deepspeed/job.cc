#include "formats/deepspeed/job.h"

#include <algorithm>

#include "core/text.h"
#include "formats/deepspeed/config.h"
#include "models/parameters.h"

namespace reshard::deepspeed {
namespace {

constexpr double kDefaultSubGroupSize = 1e9;
/// The release whose files these are, for a source that names none.
constexpr std::string_view kRelease = "0.19.5";

DType dtype_of_weights(const Checkpoint& source, const Settings& model_file, bool is_cast) {
  std::vector<NamedTensor> trained;
  for (const Parameter& parameter : source.parameters) {
    if (parameter.weight && (!source.optimizer || !parameter.optimizer_name.empty()))
      trained.push_back({parameter.name, *parameter.weight});
  }
  const DType dtype = main_dtype(trained).value_or(training_dtype(model_file));
  if (dtype == DType::kFloat64)
    throw unsupported("DeepSpeed does not train in float64").with_hint("pass --dtype");
  // peft trains its adapters in float32 within a job of 16 bits.
  return dtype == DType::kFloat32 && !is_cast ? training_dtype(model_file) : dtype;
}

Settings with_config(const Settings& model_file, const std::optional<Settings>& config) {
  if (!config) return model_file;
  const auto arena = std::make_shared<Arena>();
  const Value fields = arena->adopt(model_file.document());
  return {{arena, arena->with(fields, "ds_config", arena->adopt(config->document()))},
          config->where()};
}

void require_obeyed(const ResumingJob& job, const WriteOptions& options) {
  if (options.zero.sub_group_size && !job.is_stage3())
    throw usage_error("--sub-group-size applies only to --zero-stage 3");
  if (options.zero.round_robin == true && job.is_stage3())
    throw usage_error("--round-robin applies only to --zero-stage 1 and 2");
  if (job.stages == 1 && options.parallel.stage_layers.size() > 1)
    throw usage_error("--stage-layers lists more stages than --pp 1 has");
  if (job.has_bf16_optimizer && job.dtype != DType::kBFloat16)
    throw usage_error("BF16_Optimizer cannot train in {}", name_of(job.dtype))
        .with_hint("pass --zero-stage");
}

Document fields_for(const ResumingJob& job, const Settings& model_file, bool is_stage_given) {
  const auto arena = std::make_shared<Arena>();
  arena->adopt(model_file.document());
  Value config =
      model_file.get("ds_config").is_mapping() ? model_file.get("ds_config") : arena->dict();
  const auto set = [&](std::string_view section, std::string_view key, Value value) {
    config = arena->with(config, section, arena->with(config.get(section), key, value));
  };
  const Settings zero = model_file.section("ds_config").section("zero_optimization");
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

ResumingJob ResumingJob::of(const Checkpoint& source, const WriteOptions& options) {
  const bool follows_like = options.like && options.like->origin.format == "deepspeed";
  const Checkpoint& model = follows_like ? *options.like : source;
  const Settings model_file = with_config(template_of(model, kModelTemplate), options.job_config);
  const Settings saved =
      options.job_config ? Settings({}, "") : template_of(model, kOptimizerTemplate);
  const Settings zero = model_file.section("ds_config").section("zero_optimization");
  const ZeroOptions& asked = options.zero;
  const Degrees from = source.origin.format == "deepspeed" ? source.origin.degrees : Degrees();

  ResumingJob job{
      .data_ranks = options.dp,
      .tensor_ranks = options.parallel.tp.value_or(from.tp.value_or(1)),
      .stages = options.parallel.pp.value_or(from.pp.value_or(1)),
      .has_bf16_optimizer =
          !asked.stage &&
          (options.job_config ? picks_bf16_optimizer(*options.job_config)
                              : saved.has("partition_count") && !saved.has("zero_stage")),
      .is_round_robin = asked.round_robin.value_or(zero.is_set("round_robin_gradients")),
      .aligns_parameters =
          zero.is_set("parameter_alignment") || saved.has("param_alignment_paddings"),
      .keeps_model_ranks = !source.model_ranks.empty(),
      .dtype = dtype_of_weights(source, model_file, options.is_cast)};
  if (!options.parallel.pp && !options.parallel.stage_layers.empty())
    job.stages = std::ssize(options.parallel.stage_layers);
  job.zero_stage = asked.stage.value_or(
      job.has_bf16_optimizer
          ? 1
          : static_cast<int64_t>(std::clamp(zero.number("stage").value_or(0), 0.0, 3.0)));
  if (job.zero_stage == 0 && source.optimizer) {
    throw usage_error("{}: it was not saved with ZeRO, and each stage has a layout of its own",
                      source.origin.path.string())
        .with_hint("pass --zero-stage 1, 2 or 3, as the job's ds_config has it");
  }
  job.sub_group_size = asked.sub_group_size.value_or(static_cast<int64_t>(
      std::clamp(zero.number("sub_group_size").value_or(kDefaultSubGroupSize), 1.0, 1e18)));
  require_obeyed(job, options);
  const bool knows_round_robin =
      asked.round_robin || options.job_config || model.origin.format == "deepspeed";
  if (!knows_round_robin && source.optimizer && !job.is_stage3() && job.data_ranks > 1) {
    throw ambiguous(
        "{}: nothing tells whether the job sets round_robin_gradients, and a wrong guess would "
        "load and scramble the state",
        source.origin.path.string())
        .with_hint(
            "pass --no-round-robin or --round-robin, or --like with the job's DeepSpeed config");
  }
  job.fields = {fields_for(job, model_file, asked.stage.has_value()), model_file.where()};
  return job;
}

}  // namespace reshard::deepspeed
