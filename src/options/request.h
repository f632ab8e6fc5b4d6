// A call of one verb with its options, as the command and the Python package make it.
#pragma once

#include <tuple>

#include "compat/merge_weights.h"
#include "jobs/report_json.h"

namespace reshard {

/// kOpen is Python's `reshard.open`, which takes options but is no job.
enum class Verb : uint8_t {
  kMerge,
  kConvert,
  kInspect,
  kVerify,
  kDiff,
  kMergeWeights,
  kOpen,
  kAverage
};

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

class Request {
 public:
  Verb verb = Verb::kMerge;
  /// The checkpoint, and then the output or a second checkpoint.
  std::array<std::string, 2> paths;
  /// For `average`, the checkpoints after the first.
  std::vector<std::string> further_paths;

  /// Sets the paths from a list whose last one is the output, or the second checkpoint.
  void set_paths(std::span<const std::string> all);

  /// Every file and folder that the request names.
  std::vector<std::string> all_paths() const;

  /// One struct of options. The table sets each option in the struct that declares its field.
  template <typename Options>
  Options& get() {
    return std::get<Options>(options_);
  }
  template <typename Options>
  const Options& get() const {
    return std::get<Options>(options_);
  }

  /// The options of one verb, with each nested struct that they have filled in.
  template <typename Options>
  Options assembled() const {
    Options options = get<Options>();
    if constexpr (requires { options.source; }) options.source = get<SourceOptions>();
    if constexpr (requires { options.selection; }) options.selection = get<Selection>();
    if constexpr (requires { options.parallel; }) options.parallel = get<ModelParallel>();
    if constexpr (requires { options.zero; }) options.zero = get<ZeroOptions>();
    return options;
  }

  /// The ranks of a process group share `merge`, `convert`, `average` and `verify`.
  Result run(const Frontend& frontend, const ProcessGroup& processes) const;

 private:
  std::tuple<SourceOptions, Selection, MergeOptions, ConvertOptions, ModelParallel, ZeroOptions,
             InspectOptions, VerifyOptions, DiffOptions, MergeWeightsOptions, AverageOptions,
             JobSettings, OtherOptions>
      options_;
};

}  // namespace reshard
