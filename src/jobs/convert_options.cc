#include "jobs/convert_options.h"

#include <algorithm>

#include "core/text.h"
#include "formats/registry.h"

namespace reshard {
namespace {

using enum Format;
using Formats = std::initializer_list<Format>;

constexpr int64_t kMostRanks = int64_t{1} << 20;

class OptionCheck {
 public:
  explicit OptionCheck(Format format) : format_(format) {}

  void only_for(std::string_view flag, bool is_given, Formats formats) const {
    if (!is_given || std::ranges::find(formats, format_) != formats.end()) return;
    std::vector<std::string> names;
    for (const Format format : formats) names.emplace_back(name_of(format));
    throw usage_error("{} does not apply to --to {}", flag, name_of(format_))
        .with_hint("it is for --to " + join(names, ", "));
  }

  void count(std::string_view flag, std::optional<int64_t> given, Formats formats,
             int64_t most = kMostRanks) const {
    if (given && (*given < 1 || *given > most))
      throw usage_error("{} takes a number from 1 to {}, not {}", flag, most, *given);
    only_for(flag, given.has_value(), formats);
  }

 private:
  Format format_;
};

}  // namespace

void check_convert_options(const ConvertOptions& options, Format format) {
  const OptionCheck check(format);
  const Formats megatron{kMegatron, kMegatronDist};
  const Formats pipelined{kMegatron, kMegatronDist, kDeepSpeed};
  const Formats all_but_modelscope{kHuggingFace, kDcp,          kFsdp,     kFsdpFull,
                                   kMegatron,    kMegatronDist, kDeepSpeed};
  const ModelParallel& parallel = options.parallel;
  check.count("--dp", options.dp, {kDcp, kFsdp, kFsdpFull, kMegatron, kMegatronDist, kDeepSpeed});
  check.count("--tp", parallel.tp, {kMegatron, kMegatronDist, kModelScope, kDeepSpeed});
  check.count("--pp", parallel.pp, pipelined);
  check.count("--vpp", parallel.vpp, megatron);
  check.count("--ep", parallel.ep, megatron);
  check.count("--etp", parallel.etp, megatron);
  for (const int64_t layers : parallel.stage_layers)
    check.count("--stage-layers", layers, pipelined);
  check.only_for("--names", options.names.has_value(), megatron);
  check.count("--vocab-multiple", options.vocab_multiple, pipelined);
  check.count("--vocab-size", options.vocab_size, all_but_modelscope, INT32_MAX);
  check.only_for("--like", !options.like.empty(), all_but_modelscope);
  check.count("--zero-stage", options.zero.stage, {kDeepSpeed}, 3);
  check.count("--sub-group-size", options.zero.sub_group_size, {kDeepSpeed}, INT64_MAX / 2);
  check.only_for("--round-robin", options.zero.round_robin.has_value(), {kDeepSpeed});
  check.only_for("--max-shard-size", options.max_shard_bytes.has_value(), {kHuggingFace});
}

}  // namespace reshard
