// Items of one dtype and shape differ only in their data and their CRCs. So once one of them has
// been parsed, another can be read by comparing the rest of its bytes.
#pragma once

#include "core/tensor.h"

namespace reshard {

class ItemForm {
 public:
  struct Contents {
    std::string_view data;
    /// The CRC that the item records for the data, or zero for none.
    uint32_t crc = 0;
  };

  /// Parses an item. Returns nothing unless it is a sound zip that holds just the row-major
  /// elements of such a tensor.
  static std::optional<ItemForm> of(std::string_view item, DType dtype, const Dims& shape);

  /// Returns nothing if the item has another form.
  std::optional<Contents> match(std::string_view item) const;

 private:
  static std::optional<ItemForm> of_zip(std::string_view item);

  size_t item_bytes_ = 0;
  size_t data_offset_ = 0;
  size_t data_bytes_ = 0;
  size_t crc_offset_ = 0;
  /// The bytes that all items of this form have, each stretch with its offset.
  std::vector<std::pair<size_t, std::string>> fixed_;
};

}  // namespace reshard
