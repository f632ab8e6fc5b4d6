#include "jobs/convert/convert_options.h"

#include <algorithm>

#include "base/text.h"
#include "formats/registry.h"

namespace reshard {
namespace {

bool takes(const Target& target, std::string_view flag) {
  return std::ranges::count(target.options, flag) > 0;
}

/// DeepSpeed runs a whole model in one type, and ZeRO keeps all of its state in float32.
void check_deepspeed_casts(const Selection& selection) {
  const DType dtype = selection.dtype.value_or(DType::kFloat32);
  if (dtype != DType::kFloat32 && dtype != DType::kFloat16 && dtype != DType::kBFloat16)
    throw usage_error("DeepSpeed does not train in {}", name_of(dtype))
        .with_hint("pass --dtype fp32, bf16 or fp16");
  if (!selection.dtype_of.empty())
    throw usage_error(
        "--dtype-of does not apply to --to deepspeed, which runs a model in one type");
}

}  // namespace

void check_convert_options(const ConvertOptions& options, Format format) {
  const auto check = [&](std::string_view flag, bool is_given) {
    if (!is_given || takes(target_of(format), flag)) return;
    std::vector<std::string> names;
    for (const Target& target : all_targets()) {
      if (takes(target, flag)) names.emplace_back(target.name);
    }
    throw usage_error("{} does not apply to --to {}", flag, name_of(format))
        .with_hint("it is for --to " + join(names, ", "));
  };
  const auto check_count = [&](std::string_view flag, std::optional<int64_t> given,
                               int64_t most = kMostRanks) {
    if (given && (*given < 1 || *given > most))
      throw usage_error("{} takes a number from 1 to {}, not {}", flag, most, *given);
    check(flag, given.has_value());
  };
  const ModelParallel& parallel = options.parallel;
  check_count("--dp", options.dp);
  check_count("--tp", parallel.tp);
  check_count("--pp", parallel.pp);
  check_count("--vpp", parallel.vpp);
  check_count("--ep", parallel.ep);
  check_count("--etp", parallel.etp);
  for (const int64_t layers : parallel.stage_layers) check_count("--stage-layers", layers);
  check("--names", options.names.has_value());
  check_count("--vocab-multiple", options.vocab_multiple);
  check_count("--vocab-size", options.vocab_size, INT32_MAX);
  check("--like", !options.like.empty());
  check_count("--zero-stage", options.zero.stage, 3);
  check_count("--sub-group-size", options.zero.sub_group_size, INT64_MAX / 2);
  check("--round-robin", options.zero.round_robin.has_value());
  check("--max-shard-size", options.max_shard_bytes.has_value());
  if (format == Format::kDeepSpeed) check_deepspeed_casts(options.selection);
}

}  // namespace reshard
