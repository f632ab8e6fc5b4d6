// A call of one verb with its options, as the command and the Python package make it.
#pragma once

#include <tuple>
#include <variant>

#include "base/context.h"
#include "compat/merge_weights.h"
#include "engine/ranks/process_group.h"
#include "reshard/results.h"

namespace reshard {

/// kOpen is Python's `reshard.open`, which takes options but is no job.
enum class Verb : uint8_t { kMerge, kConvert, kInspect, kVerify, kDiff, kMergeWeights, kOpen };

/// The options that have no field of their own in the C++ API.
struct OtherOptions {
  std::optional<double> atol;
  std::optional<double> rtol;
  /// The options of `diff` for its second checkpoint.
  SourceOptions source_b;
  bool lists_tensors = false;
  bool prints_json = false;
  bool is_quiet = false;
};

using Result = std::variant<JobReport, Inspection, Verdict, Comparison>;

class Request {
 public:
  Verb verb = Verb::kMerge;
  /// The checkpoint, and then the output or a second checkpoint.
  std::array<std::string, 2> paths;

  /// The table sets each option in the struct that has its field. `run` puts those together.
  template <typename Options>
  Options& get() {
    return std::get<Options>(options_);
  }
  template <typename Options>
  const Options& get() const {
    return std::get<Options>(options_);
  }

  MergeOptions merge_options() const;
  /// The ranks of a process group share `merge`, `convert` and `verify`.
  Result run(const Frontend& frontend, const ProcessGroup& processes) const;
  std::string as_json(const Result& result, Speller speller) const;

 private:
  std::tuple<SourceOptions, Selection, MergeOptions, ConvertOptions, ModelParallel, ZeroOptions,
             InspectOptions, VerifyOptions, DiffOptions, MergeWeightsOptions, JobSettings,
             OtherOptions>
      options_;
};

}  // namespace reshard
