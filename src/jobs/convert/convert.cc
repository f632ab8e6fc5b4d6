#include "jobs/convert/convert.h"

#include "jobs/check/damage.h"
#include "jobs/convert/merge.h"
#include "jobs/convert/steps.h"
#include "jobs/locate/read.h"

namespace reshard {
namespace {

WritePlan plan_for(Checkpoint model, const WriteOptions& options, const Target& target, Job& job) {
  job.report(model.notes);
  if (target.adapt != nullptr) model = target.adapt(std::move(model), options);
  if (!target.is_export() && options.with_training_state && !model.optimizer)
    model.notes.add("there is no optimizer state to carry");
  if (!target.is_export()) note_lost_metadata(model, model.notes);
  job.report(model.notes);
  WritePlan written = target.write(model, options);
  job.report(written.notes);
  require_sound_copies(written.plan);
  return written;
}

}  // namespace

JobReport convert(const Location& checkpoint, const Location& out, ConvertOptions options,
                  const ProcessGroup& processes) {
  // An optimizer's state is that of the adapter, which the output no longer has.
  if (options.merge_adapter) options.with_optimizer = false;
  const OutputPlace place = place_for(resolved_output(out), options);
  Job job(place.folder, processes);
  const Located located = locate(checkpoint, options.source);
  const Target& target = target_for(options, located.candidate.format, located.candidate.path);
  const ReadOptions reading =
      read_options(out.context(), options.source, parts_to_read(options, target));
  return convert([&] { return read_checked(located, reading); }, target, options, job, place.file);
}

JobReport convert(const std::function<Checkpoint()>& read, const Target& target,
                  const ConvertOptions& options, Job& job, const std::string& file) {
  // Read and check.
  Checkpoint source = read();
  const Origin origin = source.origin;
  const WriteOptions write_options = write_options_for(source, options, target);
  const WriteOptions for_writer = options_for_writer(source, options, target, write_options);
  if (options.merge_adapter && write_options.like) job.add_source(*write_options.like);
  job.add_source(source, options.source);
  job.protect(origin.path.context().locate(options.like));
  if (write_options.like) job.protect(*write_options.like);

  // Transform.
  const std::vector<Transform> transforms = transforms_for(options, write_options, target);
  const auto read_afresh = [&] { return reshard::apply(transforms, read()); };
  Checkpoint model = reshard::apply(transforms, std::move(source));

  // Write a plan, execute it, and commit.
  try {
    WritePlan written =
        reading(origin.path, [&] { return plan_for(std::move(model), for_writer, target, job); });
    if (!file.empty()) written.plan.outputs.back().name = file;
    const auto find_destination = [&] {
      if (!file.empty()) return files_destination(job.folder(), written.plan);
      return target.is_export()
                 ? export_destination(job.folder(), written.plan)
                 : training_destination(job.folder(), written.plan, origin.model_index);
    };
    const OutputCheck check = check_checkpoint(read_afresh, options, target.format);
    job.execute(written.plan, find_destination,
                [&](const Location& folder) { check(file.empty() ? folder : folder / file); });
    return job.commit(written.tensors);
  } catch (const Error& error) {
    if (error.cause() != Cause::kUnreadableTensor) throw;
    throw with_exact_exclusions(error, read_afresh().weights(),
                                message("pass {}", option::kOptimizer(false)));
  }
}

}  // namespace reshard
