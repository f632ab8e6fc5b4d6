// A thousand ranks cut a thousand tensors into a million chunks. To keep a tensor and a source for
// each would take a gigabyte. So nothing is kept for a small chunk: its item is read whole, parsed
// and checked whenever a part of it is needed.
#pragma once

#include "containers/dcp/items.h"

namespace reshard {

class SmallItems : public std::enable_shared_from_this<SmallItems> {
 public:
  /// `files` has null for a file that could not be opened.
  SmallItems(const std::shared_ptr<const DcpMetadata>& metadata,
             std::span<const std::shared_ptr<DistcpFile>> files);

  /// The tensor for an entry. Returns nothing unless that has many chunks, all of them small and
  /// present, which cover it exactly once.
  std::optional<Tensor> tensor_of(size_t entry) const;

  /// Opens all items of these entries in the order of the disk, and returns the entries that have
  /// one which does not open.
  std::set<size_t> find_damaged(std::span<const size_t> entries, const Context& context) const;

 private:
  class Table;

  std::shared_ptr<const DcpMetadata> metadata_;
  /// For each file, the elements of all its small items.
  std::vector<SourcePtr> sources_;
};

}  // namespace reshard
