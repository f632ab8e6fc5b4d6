#include "engine/read/scanner.h"

#include <deque>

#include "engine/read/batches.h"
#include "engine/read/tiling.h"

namespace reshard {
namespace {

/// About the memory that one Run takes. All runs of a batch are held at once.
constexpr int64_t kBytesPerRun = 256;

}  // namespace

Scanner::Scanner(const Context& context, std::function<void(const Error&)> on_error)
    : context_(context),
      on_error_(std::move(on_error)),
      pool_(context, [this] { context_.report_progress(done_bytes_, total_bytes_); }),
      tracker_([this](const Error& error) { report(error); }) {}

void Scanner::report(const Error& error) {
  if (!on_error_ || error.kind() == ErrorKind::kCancelled) throw Error(error);
  const std::scoped_lock lock(error_mutex_);
  on_error_(error);
}

bool Scanner::attempt(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const Error& error) {
    report(error);
    return false;
  }
}

Scanner::ReadPattern Scanner::pattern_of(const Item& item) const {
  ReadPattern pattern;
  int64_t width = 1;
  int64_t ideal_bytes = 0;
  int64_t runs = 0;
  for (const Tensor& tensor : item) {
    if (const Error* problem = tensor.problem()) throw Error(*problem);
    width = std::max(width, width_of(tensor.dtype()));
    const auto add_run = [&](const Run& run) {
      const int64_t pieces = std::min(interleaving_of(run), kBufferBudget);
      const bool is_one_stream = run.source->is_sequential() && pieces == 1;
      // Streams that lie side by side start again for each block, and a transposed view is read
      // in full for each.
      ideal_bytes =
          std::max(ideal_bytes, needs_tiles(run) && !is_one_stream ? kBufferBudget
                                                                   : pieces * kEfficientReadBytes);
      pattern.is_sequential = pattern.is_sequential || run.source->is_sequential();
      ++runs;
    };
    // The items of a remote file that are still closed are plain, and will come from memory.
    std::vector<Unopened> closed;
    tensor.visit_range(0, tensor.numel(), 0, add_run,
                       context_.has_remote_store() ? &closed : nullptr);
  }
  const int64_t block_bytes = std::min(ideal_bytes, largest_block_bytes());
  pattern.block_elements = std::max<int64_t>(1, block_bytes / width / kScanUnit) * kScanUnit;
  pattern.buffer_bytes =
      std::ssize(item) *
      (pattern.is_sequential ? 2 * kDecompressorBytes : pattern.block_elements * width);
  const int64_t size_bytes = std::ssize(item) * std::min(item[0].numel(), kBufferBudget) * width;
  const int64_t batch_bytes = std::max(size_bytes, runs * kBytesPerRun);
  if (!pattern.is_sequential && size_bytes < runs * kEfficientReadBytes &&
      batch_bytes <= largest_block_bytes())
    pattern.batch_bytes = batch_bytes;
  return pattern;
}

void Scanner::open(std::span<const Tensor> tensors) { open_items(tensors, pool_, on_error_); }

void Scanner::read(std::span<const Block> blocks, WorkerState& worker, const Visitor& visit) {
  constexpr int64_t kAlignment = 64;
  std::vector<Run> runs;
  std::vector<int64_t> offsets;
  int64_t size_bytes = 0;
  for (const Block& block : blocks) {
    for (const Tensor& tensor : block.tensors) {
      const int64_t offset = offsets.emplace_back(round_up(size_bytes, kAlignment));
      tensor.visit_range(block.begin, block.end, offset,
                         [&](Run run) { runs.push_back(std::move(run)); });
      size_bytes = offset + ((block.end - block.begin) * width_of(tensor.dtype()));
    }
  }
  char* const buffer = worker.buffer.take(size_bytes).data();
  worker.gatherer.gather_all(std::move(runs), buffer);

  auto offset = offsets.begin();
  for (const Block& block : blocks) {
    std::array<Elements, 2> sides;
    for (size_t side = 0; side < block.tensors.size(); ++side) {
      const DType dtype = block.tensors[side].dtype();
      const int64_t side_bytes = (block.end - block.begin) * width_of(dtype);
      sides.at(side) = {dtype, {buffer + *offset++, static_cast<size_t>(side_bytes)}};
      done_bytes_ += side_bytes;
    }
    visit(block.item, block.begin, std::span(sides).first(block.tensors.size()));
  }
}

void Scanner::read_blocks(Block whole, const ReadPattern& pattern, int64_t step,
                          WorkerState& worker, const Visitor& visit) {
  // One thread passes through a stream once.
  const int64_t begin = step * pattern.block_elements;
  const int64_t end =
      pattern.is_sequential ? whole.end : std::min(begin + pattern.block_elements, whole.end);
  for (int64_t at = begin; at < end; at += pattern.block_elements) {
    pool_.throw_if_stopping();
    const Block block{whole.item, whole.tensors, at, std::min(at + pattern.block_elements, end)};
    read({&block, 1}, worker, visit);
  }
}

std::vector<Scanner::ReadPattern> Scanner::prepare(std::span<const Item> items) {
  std::vector<Tensor> tensors;
  for (const Item& item : items) tensors.insert(tensors.end(), item.begin(), item.end());
  for (const Tensor& tensor : tensors)
    total_bytes_ = checked_add(total_bytes_, tensor.size_bytes());
  open_large_items(tensors, pool_, on_error_);
  std::vector<ReadPattern> patterns(items.size());
  pool_.run({std::ssize(items), [&](int64_t i, int /*worker*/) {
               attempt([&] { patterns[i] = pattern_of(items[i]); });
             }});
  return patterns;
}

void Scanner::scan(std::span<const Item> items, const Visitor& visit) {
  const std::vector<ReadPattern> patterns = prepare(items);
  std::deque<WorkerState> workers;
  while (std::ssize(workers) < pool_.most_threads()) workers.push_back({Gatherer(&tracker_)});
  std::vector<ReadTask> tasks;
  std::vector<std::vector<Block>> batches;
  int64_t batch_bytes = 0;
  int64_t buffer_bytes = 0;
  for (size_t i = 0; i < items.size(); ++i) {
    const ReadPattern& pattern = patterns[i];
    const Block whole{i, items[i], 0, items[i][0].numel()};
    if (pattern.batch_bytes > 0) {
      if (batches.empty() || batch_bytes + pattern.batch_bytes > largest_block_bytes()) {
        batches.emplace_back();
        batch_bytes = 0;
      }
      batches.back().push_back(whole);
      batch_bytes += pattern.batch_bytes;
      buffer_bytes = std::max(buffer_bytes, 2 * batch_bytes);
    } else if (pattern.block_elements > 0) {
      buffer_bytes = std::max(buffer_bytes, pattern.buffer_bytes);
      const auto read_step = [&, whole](int64_t step, int worker) {
        attempt([&] { read_blocks(whole, patterns[whole.item], step, workers[worker], visit); });
      };
      const auto foresee = [whole, count = pattern.block_elements](int64_t step, Reads& reads) {
        for (const Tensor& tensor : whole.tensors)
          reads.add(tensor, step * count, std::min((step + 1) * count, whole.end));
      };
      const int64_t steps =
          pattern.is_sequential ? 1 : divide_up(whole.end, pattern.block_elements);
      tasks.push_back({{steps, read_step}, foresee});
    }
  }
  const auto read_batch = [&](int64_t i, int worker) {
    if (attempt([&] { read(batches[i], workers[worker], visit); })) return;
    // A fault in one item must not keep the others from being seen.
    for (const Block& one : batches[i]) attempt([&] { read({&one, 1}, workers[worker], visit); });
  };
  const auto foresee_batch = [&](int64_t i, Reads& reads) {
    for (const Block& block : batches[i]) {
      for (const Tensor& tensor : block.tensors) reads.add(tensor, block.begin, block.end);
    }
  };
  tasks.push_back({{std::ssize(batches), read_batch}, foresee_batch});
  run_reads(std::move(tasks), pool_,
            {context_.has_remote_store(), buffer_bytes + (2 * kWindowBytes)});
}

std::vector<Difference> Scanner::compare(std::span<const Item> items,
                                         const std::optional<Tolerance>& tolerance) {
  std::vector<Difference> differences(items.size());
  std::mutex mutex;
  scan(items, [&](size_t item, int64_t first_position, std::span<const Elements> blocks) {
    const Difference found = reshard::compare(blocks[0], blocks[1], first_position, tolerance);
    const std::scoped_lock lock(mutex);
    differences[item].add(found);
  });
  return differences;
}

void Scanner::finish_records(const ProcessGroup& processes) {
  tracker_.share_among(processes);
  std::vector<Item> gaps;
  for (const Source* source : tracker_.unfinished()) {
    for (const auto& [offset, size] : tracker_.gaps_in(*source))
      gaps.push_back({Tensor::dense(source->shared_from_this(), DType::kUInt8, {size}, offset)});
  }
  scan(gaps, [](size_t, int64_t, std::span<const Elements>) {});
}

}  // namespace reshard
