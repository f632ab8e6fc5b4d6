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

/// `reshard merge`.
RESHARD_API JobReport merge(const std::filesystem::path& checkpoint,
                            const std::filesystem::path& out, const MergeOptions& options = {},
                            const JobSettings& settings = {});

/// `reshard convert`.
RESHARD_API JobReport convert(const std::filesystem::path& checkpoint,
                              const std::filesystem::path& out, const ConvertOptions& options = {},
                              const JobSettings& settings = {});

/// `reshard inspect`.
RESHARD_API Inspection inspect(const std::filesystem::path& checkpoint,
                               const InspectOptions& options = {},
                               const JobSettings& settings = {});

/// `reshard verify`. Damage is listed in the verdict. It throws only if nothing could be checked.
RESHARD_API Verdict verify(const std::filesystem::path& checkpoint,
                           const VerifyOptions& options = {}, const JobSettings& settings = {});

/// `reshard diff`.
RESHARD_API Comparison diff(const std::filesystem::path& a, const std::filesystem::path& b,
                            const DiffOptions& options = {}, const JobSettings& settings = {});

/// The digests that `reshard inspect --digest` prints, one for each part that the checkpoint has.
RESHARD_API std::vector<PartDigest> digest(const std::filesystem::path& checkpoint,
                                           const SourceOptions& options = {},
                                           const JobSettings& settings = {});

/// A checkpoint of any format, with the names that `merge` writes. It holds no tensor data, and
/// may be used from many threads.
class RESHARD_API CheckpointReader {
 public:
  explicit CheckpointReader(const std::filesystem::path& path, const SourceOptions& options = {},
                            const JobSettings& settings = {});

  /// Empty for a part that the checkpoint does not have.
  std::vector<TensorInfo> list(Part part = Part::kModel) const;

  /// `into` must have exactly the size of what is read.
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
  /// A vector becomes a tuple, as Adam's "betas" are.
  using Setting = std::variant<bool, int64_t, double, std::vector<double>>;

  CheckpointBuilder();

  void add_weight(const TensorInfo& weight, std::span<const std::byte> elements);
  /// `slot.name` is "exp_avg", "step" or the like. The weight must have been added.
  void add_slot(const std::string& weight, const TensorInfo& slot,
                std::span<const std::byte> elements);
  void add_group(const std::vector<std::string>& weights,
                 const std::map<std::string, Setting>& settings);
  /// A config.json, a tokenizer's file or the like, to be copied.
  void add_side_file(const std::filesystem::path& file);

  /// `options.to` must be set.
  JobReport write(const std::filesystem::path& out, const ConvertOptions& options,
                  const JobSettings& settings = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace reshard
