// The steps of `convert`, and the checks of a finished output.
#pragma once

#include "formats/driver.h"
#include "jobs/output/job.h"

namespace reshard {

/// A step from one checkpoint to another. It changes only recipes, and reads no tensor.
using Transform = std::function<Checkpoint(Checkpoint)>;

Checkpoint apply(std::span<const Transform> transforms, Checkpoint checkpoint);

/// The format to write, which by default is that of the source. Throws for an option that is out of
/// range, or that means nothing for this format. `path` names the source in messages.
const Target& target_for(const ConvertOptions& options, const FormatInfo& source,
                         const Location& path);

/// Where an output goes. `file` is empty unless the output is one file, which is then to have that
/// name.
struct OutputPlace {
  Location folder;
  std::string file;
};

OutputPlace place_for(const Location& out, const ConvertOptions& options);

PartsToRead parts_to_read(const ConvertOptions& options, const Target& target);

/// The options for the writer. This reads the checkpoint or the config that `options.like` names.
WriteOptions write_options_for(const Checkpoint& source, const ConvertOptions& options,
                               const Target& target);

/// The options without those that the transforms have used up, such as the base of an adapter.
WriteOptions options_for_writer(const Checkpoint& source, const ConvertOptions& options,
                                const Target& target, WriteOptions all);

/// The transforms that drop, compute, filter, rename and cast as the options ask. The arguments
/// must outlive them.
std::vector<Transform> transforms_for(const ConvertOptions& options,
                                      const WriteOptions& write_options, const Target& target);

// The checks that JobSettings::verify asks for trust nothing that the job had in memory. They open
// the source and the output afresh, verify the output's headers, and compare the two as `diff`
// does.

/// Checks the output of `merge`. `open_source` gives the tensors that the user asked for.
OutputCheck check_weight_files(std::function<std::vector<NamedTensor>()> open_source,
                               const Plan& plan);

/// Checks the output of `convert`. `open_source` gives the source after filters and casts.
OutputCheck check_checkpoint(std::function<Checkpoint()> open_source, const ConvertOptions& options,
                             const FormatInfo& format);

}  // namespace reshard
