// The C++ API. Every failure is a reshard::Error. Elements are always packed in row-major order.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <variant>

#include "reshard/error.h"
#include "reshard/options.h"
#include "reshard/results.h"

namespace reshard {

/// Joins one part of a checkpoint into whole tensors in weight files, as `reshard merge` does.
RESHARD_API JobReport merge(const std::filesystem::path& checkpoint,
                            const std::filesystem::path& out, const MergeOptions& options = {},
                            const JobSettings& settings = {});

/// Writes a checkpoint in another format or for other ranks, as `reshard convert` does.
RESHARD_API JobReport convert(const std::filesystem::path& checkpoint,
                              const std::filesystem::path& out, const ConvertOptions& options = {},
                              const JobSettings& settings = {});

/// Writes the weighted mean of several checkpoints of one model, as `reshard average` does.
RESHARD_API JobReport average(const std::vector<std::filesystem::path>& checkpoints,
                              const std::filesystem::path& out, const AverageOptions& options = {},
                              const JobSettings& settings = {});

/// Describes a checkpoint, as `reshard inspect` does.
RESHARD_API Inspection inspect(const std::filesystem::path& checkpoint,
                               const InspectOptions& options = {},
                               const JobSettings& settings = {});

/// Checks a checkpoint, as `reshard verify` does. Damage is listed in the verdict. It throws only
/// if nothing could be checked.
RESHARD_API Verdict verify(const std::filesystem::path& checkpoint,
                           const VerifyOptions& options = {}, const JobSettings& settings = {});

/// Compares two checkpoints, as `reshard diff` does.
RESHARD_API Comparison diff(const std::filesystem::path& a, const std::filesystem::path& b,
                            const DiffOptions& options = {}, const JobSettings& settings = {});

/// The digests that `reshard inspect --digest` prints, one for each part that the checkpoint has.
RESHARD_API std::vector<PartDigest> digest(const std::filesystem::path& checkpoint,
                                           const SourceOptions& options = {},
                                           const JobSettings& settings = {});

/// Reads tensors from a checkpoint of any format, under the names that `merge` writes. It holds no
/// tensor data, and may be used from many threads.
class RESHARD_API CheckpointReader {
 public:
  explicit CheckpointReader(const std::filesystem::path& path, const SourceOptions& options = {},
                            const JobSettings& settings = {});

  /// Lists the tensors of a part. The list is empty if the checkpoint does not have that part.
  std::vector<TensorInfo> list(Part part = Part::kModel) const;

  /// Reads a whole tensor. `into` must have exactly the size of what is read.
  void read(Part part, const std::string& name, std::span<std::byte> into) const;
  /// Reads only the box of that `shape` which starts at `origin`.
  void read(Part part, const std::string& name, const std::vector<int64_t>& origin,
            const std::vector<int64_t>& shape, std::span<std::byte> into) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Makes a checkpoint of tensors in memory. Nothing is copied: the memory must last until `write`
/// has returned.
class RESHARD_API CheckpointBuilder {
 public:
  /// An optimizer's setting. A vector is saved as a tuple, as Adam's "betas" are.
  using Setting = std::variant<bool, int64_t, double, std::vector<double>>;

  CheckpointBuilder();

  void add_weight(const TensorInfo& weight, std::span<const std::byte> elements);
  /// Adds optimizer state to a weight that was added before. `slot.name` is, say, "exp_avg".
  void add_slot(const std::string& weight, const TensorInfo& slot,
                std::span<const std::byte> elements);
  void add_group(const std::vector<std::string>& weights,
                 const std::map<std::string, Setting>& settings);
  /// Adds a file to be copied beside the tensors, such as a config.json or a tokenizer's file.
  void add_side_file(const std::filesystem::path& file);

  /// Writes the checkpoint in the format `options.to`, which must be set.
  JobReport write(const std::filesystem::path& out, const ConvertOptions& options,
                  const JobSettings& settings = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace reshard
