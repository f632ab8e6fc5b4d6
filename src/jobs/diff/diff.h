// Compares two checkpoints as models.
#pragma once

#include "engine/read/scanner.h"
#include "jobs/locate/locate.h"

namespace reshard {

struct DiffOptions {
  std::array<SourceOptions, 2> sources;
  /// Applied to both.
  Selection selection;
  /// By default all that both have.
  std::optional<Part> part;
  /// With one, floating dtypes may differ too.
  std::optional<Tolerance> tolerance;
  /// The number of tokens. Any further rows of an embedding are padding.
  std::optional<int64_t> vocab_size;
};

struct Mismatch {
  enum class Kind : uint8_t { kOnlyInA, kOnlyInB, kShape, kDtype, kValues, kSetting };

  Kind kind = Kind::kValues;
  Part part = Part::kModel;
  std::string name;
  std::string message;
  std::array<std::optional<Tensor>, 2> tensors;
  /// Set if the values were compared, with the index of the largest error.
  std::optional<Difference> difference;
  Dims index;
};

struct Comparison {
  std::array<fs::path, 2> paths;
  /// The parts that both have.
  std::vector<Part> parts;
  /// The pairs whose values were compared.
  int64_t tensors = 0;
  /// Over all of them, within the tolerance or not.
  double largest_error = 0;
  std::vector<Mismatch> mismatches;
  std::vector<Note> notes;
  std::vector<std::string> warnings;
};

Comparison diff(const fs::path& a, const fs::path& b, const DiffOptions& options,
                const ScanSettings& settings);

/// The half of `diff` that follows reading.
Comparison diff_models(std::array<Checkpoint, 2> models, const DiffOptions& options,
                       const ScanSettings& settings);

/// Goes by the names as they are.
Comparison diff_tensors(std::span<const NamedTensor> a, std::span<const NamedTensor> b,
                        const ScanSettings& settings);

}  // namespace reshard
