// The CRC-32 of zip files, summed from pieces in any order.
#pragma once

#include <cstdint>
#include <string_view>

namespace reshard {

uint32_t crc_of(std::string_view bytes, uint32_t crc_so_far = 0);

/// What a piece adds to the CRC of a whole in which `bytes_after` follow it. The whole's CRC is the
/// XOR of the shares of its pieces.
uint32_t crc_share(uint32_t crc_of_piece, int64_t bytes_after);
inline uint32_t crc_share(std::string_view piece, int64_t bytes_after) {
  return crc_share(crc_of(piece), bytes_after);
}

}  // namespace reshard
