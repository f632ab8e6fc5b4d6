#include "engine/scanner.h"

#include <algorithm>

#include "engine/batches.h"
#include "engine/pool_checksums.h"
#include "engine/tiling.h"

namespace reshard {
namespace {

/// Shared among the threads.
constexpr int64_t kBufferBudget = int64_t{16} << 20;
/// A block grows until the pieces that it reads are about this long.
constexpr int64_t kWantedReadBytes = int64_t{32} << 10;

}  // namespace

Scanner::Scanner(ScanSettings settings, std::function<void(const Error&)> on_error)
    : settings_(std::move(settings)),
      on_error_(std::move(on_error)),
      crew_(settings_.threads,
            [this] {
              if (settings_.on_progress) settings_.on_progress(done_bytes_, total_bytes_);
            }),
      ledger_([this](const Error& error) { report(error); }) {}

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

Scanner::Pace Scanner::pace_of(const Item& item) const {
  Pace pace;
  int64_t width = 1;
  int64_t wanted_bytes = 0;
  for (const Tensor& tensor : item) {
    if (const Error* problem = tensor.problem()) throw Error(*problem);
    width = std::max(width, width_of(tensor.dtype()));
    tensor.visit_range(0, tensor.numel(), 0, [&](const Run& run) {
      const int64_t pieces = std::min(interleaving_of(run), kBufferBudget);
      const bool is_one_stream = run.source->is_sequential() && pieces == 1;
      // Streams that lie side by side start again for each block, and a transposed view is read
      // in full for each.
      wanted_bytes =
          std::max(wanted_bytes,
                   needs_tiles(run) && !is_one_stream ? kBufferBudget : pieces * kWantedReadBytes);
      pace.is_sequential = pace.is_sequential || run.source->is_sequential();
    });
  }
  const int64_t block_bytes = std::min(wanted_bytes, kBufferBudget / 2 / crew_.threads());
  pace.block_elements = std::max<int64_t>(1, block_bytes / width / kScanUnit) * kScanUnit;
  // A decompressor has a window of its own.
  pace.buffer_bytes =
      pace.is_sequential ? kBufferBudget : std::ssize(item) * pace.block_elements * width;
  return pace;
}

void Scanner::open(std::span<const Tensor> tensors) { open_items(tensors, crew_); }

void Scanner::scan(std::span<const Item> items, const Visitor& visit) {
  std::vector<Tensor> tensors;
  for (const Item& item : items) tensors.insert(tensors.end(), item.begin(), item.end());
  for (const Tensor& tensor : tensors)
    total_bytes_ = checked_add(total_bytes_, tensor.size_bytes());
  open(tensors);
  std::vector<Pace> paces(items.size());
  crew_.run({std::ssize(items),
             [&](int64_t i, int /*worker*/) { attempt([&] { paces[i] = pace_of(items[i]); }); }});

  std::deque<Hand> hands;
  while (std::ssize(hands) < crew_.most_threads()) hands.push_back({Gatherer(&ledger_)});
  const auto read_block = [&](size_t i, int64_t block, Hand& hand) {
    const int64_t begin = block * paces[i].block_elements;
    const int64_t end = std::min(begin + paces[i].block_elements, items[i][0].numel());
    std::array<Elements, 2> blocks;
    for (size_t side = 0; side < items[i].size(); ++side) {
      const Tensor& tensor = items[i][side];
      const Bytes buffer = hand.buffers.at(side).take((end - begin) * width_of(tensor.dtype()));
      hand.gatherer.gather_range(tensor, begin, end, buffer.data());
      blocks.at(side) = {tensor.dtype(), {buffer.data(), buffer.size()}};
      done_bytes_ += std::ssize(buffer);
    }
    visit(i, begin, std::span(blocks).first(items[i].size()));
  };

  std::vector<Chore> chores;
  int64_t buffer_bytes = 0;
  for (size_t i = 0; i < items.size(); ++i) {
    if (paces[i].block_elements == 0) continue;
    buffer_bytes = std::max(buffer_bytes, paces[i].buffer_bytes);
    const int64_t blocks = divide_up(items[i][0].numel(), paces[i].block_elements);
    // One thread passes through a stream once.
    const int64_t blocks_per_step = paces[i].is_sequential ? blocks : 1;
    chores.push_back(
        {paces[i].is_sequential ? 1 : blocks, [&, i, blocks_per_step](int64_t step, int worker) {
           attempt([&] {
             for (int64_t block = step; block < step + blocks_per_step; ++block) {
               crew_.throw_if_stopping();
               read_block(i, block, hands[worker]);
             }
           });
         }});
  }
  crew_.run(chores, buffer_bytes + (2 * kWindowBytes));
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

void Scanner::finish_records(const Team& team) {
  pool_checksums(ledger_, team);
  std::vector<Item> gaps;
  for (const Source* source : ledger_.unfinished()) {
    for (const auto& [offset, size] : ledger_.gaps_in(*source))
      gaps.push_back({Tensor::dense(source->shared_from_this(), DType::kUInt8, {size}, offset)});
  }
  scan(gaps, [](size_t, int64_t, std::span<const Elements>) {});
}

}  // namespace reshard
