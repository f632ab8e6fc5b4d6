#include "engine/read/read_into.h"

#include <deque>
#include <set>

#include "engine/read/batches.h"
#include "engine/read/tiling.h"

namespace reshard {
namespace {

std::vector<const Source*> files_behind(std::span<const Tiling> tilings) {
  std::set<const Source*> seen;
  for (const Tiling& tiling : tilings)
    visit_stored(tiling.run(),
                 [&](const Run& run) { seen.insert(run.source->file_position().file); });
  seen.erase(nullptr);
  return {seen.begin(), seen.end()};
}

/// A caller may keep its tensors for hours, and their offsets mean nothing in a file saved anew.
void require_unchanged_files(std::span<const Source* const> files, WorkerPool& pool) {
  if (files.size() == 1) {
    files[0]->require_unchanged();
  } else {
    pool.run(
        {std::ssize(files), [&](int64_t i, int /*worker*/) { files[i]->require_unchanged(); }});
  }
}

}  // namespace

ReadRequest ReadRequest::packed(Tensor tensor, char* target) {
  Dims strides = dense_strides(tensor.shape(), width_of(tensor.dtype()));
  return {std::move(tensor), target, std::move(strides)};
}

void read_into(std::span<const ReadRequest> requests, const Context& context,
               bool finishes_records) {
  WorkerPool pool(context);
  const auto tensors = mapped(requests, &ReadRequest::tensor);
  open_items(tensors, pool);
  std::vector<std::vector<Run>> runs(requests.size());
  pool.run({std::ssize(requests), [&](int64_t i, int /*worker*/) {
              const Tensor& tensor = requests[i].tensor;
              if (const Error* problem = tensor.problem()) throw Error(*problem);
              tensor.visit_runs(Box::whole(tensor.shape()), {.strides = requests[i].strides},
                                [&](Run run) { runs[i].push_back(std::move(run)); });
            }});
  std::vector<Tiling> tilings;
  std::vector<char*> targets;
  for (size_t i = 0; i < requests.size(); ++i) {
    for (Run& run : runs[i]) tilings.emplace_back(std::move(run), kWindowBytes);
    targets.resize(tilings.size(), requests[i].target);
  }

  ChecksumTracker tracker;
  std::deque<Gatherer> gatherers;
  for (int worker = 0; worker < pool.most_threads(); ++worker) gatherers.emplace_back(&tracker);
  const bool has_streams = std::ranges::any_of(
      tilings, [](const Tiling& tiling) { return tiling.run().source->is_sequential(); });
  const std::vector<const Source*> files = files_behind(tilings);
  run_reads(tile_tasks(tilings, pool,
                       [&](size_t position, Run tile, int worker) {
                         gatherers[worker].gather(std::move(tile), targets[position]);
                       }),
            pool,
            {.is_remote = std::ranges::any_of(files, &Source::is_remote),
             .bytes_per_worker = has_streams ? 2 * kDecompressorBytes : kWindowBytes});
  if (finishes_records) {
    finish_checksums(tracker, pool, [&](int worker) -> Gatherer& { return gatherers[worker]; });
  }
  require_unchanged_files(files, pool);
}

void finish_checksums(ChecksumTracker& tracker, WorkerPool& pool,
                      const std::function<Gatherer&(int)>& gatherer_of) {
  constexpr int64_t kBytesBetweenChecks = 64 * kWindowBytes;
  const std::vector<const Source*> sources = tracker.worth_finishing();
  const auto finish = [&](int64_t i, int worker) {
    for (const auto& [offset, size] : tracker.gaps_in(*sources[i])) {
      for (int64_t done = 0; done < size; done += kBytesBetweenChecks) {
        pool.throw_if_stopping();
        gatherer_of(worker).sum(*sources[i], offset + done,
                                std::min(kBytesBetweenChecks, size - done));
      }
    }
  };
  pool.run({std::ssize(sources), finish}, 2 * kDecompressorBytes);
}

}  // namespace reshard
