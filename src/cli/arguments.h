// The command line, parsed into what the jobs take.
#pragma once

#include <string>

#include "compat/merge_weights.h"
#include "jobs/convert/merge.h"
#include "jobs/diff/diff.h"

namespace reshard::cli {

enum class Verb : uint8_t { kPrint, kMerge, kConvert, kMergeWeights, kInspect, kVerify, kDiff };

struct Arguments {
  Verb verb = Verb::kPrint;
  /// For kPrint: the help or the version.
  std::string text;
  std::string checkpoint;
  /// The output, or the second checkpoint.
  std::string out;
  SourceOptions source;
  MergeOptions merge;
  ConvertOptions convert;
  MergeWeightsOptions merge_weights;
  DiffOptions diff;
  JobSettings settings;
  bool quick = false;
  bool digest = false;
  bool print_rules = false;
  bool draw_map = false;
  bool list_tensors = false;
  bool json = false;
  bool quiet = false;
};

/// Fills `arguments` as far as it gets, and throws for a bad command line.
void parse_arguments(int argc, const char* const* argv, Arguments& arguments);

}  // namespace reshard::cli
