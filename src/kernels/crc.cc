#include "kernels/crc.h"

#include <libdeflate.h>
#include <zlib.h>

namespace reshard {

uint32_t crc_of(std::string_view bytes, uint32_t crc_so_far) {
  return bytes.empty() ? crc_so_far : libdeflate_crc32(crc_so_far, bytes.data(), bytes.size());
}

uint32_t crc_share(uint32_t crc_of_piece, int64_t bytes_after) {
  return bytes_after == 0 ? crc_of_piece
                          : static_cast<uint32_t>(crc32_combine(crc_of_piece, 0, bytes_after));
}

}  // namespace reshard
