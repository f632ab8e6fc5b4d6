// Makes messages that name options. The library never spells an option itself.
#pragma once

#include <span>
#include <type_traits>

#include "base/formatted.h"
#include "reshard/message.h"

namespace reshard {

/// Names an option in a message. Calling it adds a value, as in `option::kTo("hf")`.
struct OptionName {
  std::string_view name;
  std::string_view field;

  Option operator()(Option::Value value = {}) const {
    return {std::string(name), std::string(field), std::move(value)};
  }
  bool operator==(const OptionName&) const = default;
};

/// The options that the library has to mention. options/table.cc defines all options.
namespace option {

inline constexpr OptionName kTag{"tag", "SourceOptions::tag"};
inline constexpr OptionName kModelIndex{"model_index", "SourceOptions::model_index"};
inline constexpr OptionName kKey{"key", "SourceOptions::key"};
inline constexpr OptionName kShapes{"shapes", "SourceOptions::shapes"};
inline constexpr OptionName kRules{"rules", "SourceOptions::rules"};
inline constexpr OptionName kSourceRanks{"source_ranks", "SourceOptions::source_ranks"};
inline constexpr OptionName kOptimizerOrder{"optimizer_order", "SourceOptions::optimizer_order"};
inline constexpr OptionName kWith{"with_folders", "SourceOptions::with_folders"};
inline constexpr OptionName kInclude{"include", "Selection::include"};
inline constexpr OptionName kExclude{"exclude", "Selection::exclude"};
inline constexpr OptionName kStripPrefix{"strip_prefix", "Selection::strip_prefixes"};
inline constexpr OptionName kRename{"rename", "Selection::renamings"};
inline constexpr OptionName kKeepWrappers{"keep_wrappers", "Selection::keep_wrappers"};
inline constexpr OptionName kDtype{"dtype", "Selection::dtype"};
inline constexpr OptionName kDtypeOf{"dtype_of", "Selection::dtype_of"};
inline constexpr OptionName kPart{"part", "MergeOptions::part"};
inline constexpr OptionName kFormat{"format", "MergeOptions::format"};
inline constexpr OptionName kMaxShardSize{"max_shard_size", "max_shard_bytes"};
inline constexpr OptionName kTo{"to", "ConvertOptions::to"};
inline constexpr OptionName kLike{"like", "ConvertOptions::like"};
inline constexpr OptionName kOptimizer{"optimizer", "ConvertOptions::with_optimizer"};
inline constexpr OptionName kMergeAdapter{"merge_adapter", "ConvertOptions::merge_adapter"};
inline constexpr OptionName kQuantize{"quantize", "ConvertOptions::quantize"};
inline constexpr OptionName kWeights{"weights", "AverageOptions::weights"};
inline constexpr OptionName kDp{"dp", "ConvertOptions::dp"};
inline constexpr OptionName kTp{"tp", "ModelParallel::tp"};
inline constexpr OptionName kPp{"pp", "ModelParallel::pp"};
inline constexpr OptionName kVpp{"vpp", "ModelParallel::vpp"};
inline constexpr OptionName kEp{"ep", "ModelParallel::ep"};
inline constexpr OptionName kEtp{"etp", "ModelParallel::etp"};
inline constexpr OptionName kStageLayers{"stage_layers", "ModelParallel::stage_layers"};
inline constexpr OptionName kNames{"names", "ConvertOptions::names"};
inline constexpr OptionName kVocabSize{"vocab_size", "vocab_size"};
inline constexpr OptionName kVocabMultiple{"vocab_multiple", "ConvertOptions::vocab_multiple"};
inline constexpr OptionName kIgnoreSetting{"ignore_setting", "SourceOptions::ignored_settings"};
inline constexpr OptionName kZeroStage{"zero_stage", "ZeroOptions::stage"};
inline constexpr OptionName kSubGroupSize{"sub_group_size", "ZeroOptions::sub_group_size"};
inline constexpr OptionName kRoundRobin{"round_robin", "ZeroOptions::round_robin"};
inline constexpr OptionName kForce{"force", "JobSettings::force"};
inline constexpr OptionName kVerify{"verify", "JobSettings::verify"};
inline constexpr OptionName kResume{"resume", "JobSettings::resume"};
inline constexpr OptionName kReplicas{"replicas", "JobSettings::first_replica"};
inline constexpr OptionName kMemory{"memory", "JobSettings::memory_bytes"};
inline constexpr OptionName kQuick{"quick", "VerifyOptions::is_quick"};
inline constexpr OptionName kAtol{"atol", "Tolerance::absolute"};
inline constexpr OptionName kRtol{"rtol", "Tolerance::relative"};
inline constexpr OptionName kWithRules{"with_rules", "InspectOptions::with_rules"};
inline constexpr OptionName kSafeSerialization{"safe_serialization",
                                               "MergeWeightsOptions::safe_serialization"};

}  // namespace option

template <typename T>
concept NamesOptions =
    std::same_as<T, OptionName> || std::same_as<T, Option> || std::same_as<T, Message>;

/// A format string that is checked against its arguments, of which options count as text.
template <typename... Args>
using MessageFormat = fmt::format_string<std::conditional_t<NamesOptions<Args>, int, Args>...>;

/// Replaces each "{}" in `format` with the next of `parts`.
Message compose(fmt::string_view format, std::span<const Message> parts);

/// Works like `formatted`, but an argument may be an option or a message. If one is, every field
/// must be a plain "{}".
template <typename... Args>
Message message(MessageFormat<Args...> format, const Args&... args) {
  if constexpr ((NamesOptions<Args> || ...)) {
    const auto part = []<typename T>(const T& argument) -> Message {
      if constexpr (std::same_as<T, OptionName>)
        return argument();
      else if constexpr (NamesOptions<T>)
        return argument;
      else
        return formatted("{}", argument);
    };
    return compose(format_text(format), {{part(args)...}});
  } else {
    return formatted_from(format_text(format), fmt::make_format_args(args...));
  }
}

}  // namespace reshard
