#include "support/archives.h"

#include <zlib.h>

#include "containers/binary.h"
#include "kernels/crc.h"

namespace reshard {
namespace {

template <typename T>
std::string fields(std::initializer_list<size_t> values) {
  std::string bytes;
  for (const size_t value : values) append_field<T>(bytes, value);
  return bytes;
}

std::string deflated(const std::string& bytes) {
  uLongf size = compressBound(bytes.size());
  std::string stream(size, '\0');
  compress(reinterpret_cast<Bytef*>(stream.data()), &size,
           reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
  return stream.substr(2, size - 6);  // Without zlib's own header and sum.
}

}  // namespace

std::string zip_of(const std::vector<Member>& members, ZipStyle style) {
  const bool is_deflated = style == ZipStyle::kDeflated;
  std::string body;
  std::string directory;
  for (const auto& [name, bytes] : members) {
    const std::string data = is_deflated ? deflated(bytes) : bytes;
    const std::string form = fields<uint16_t>({20, /*flags=*/8, is_deflated ? 8U : 0U, 0, 0});
    const uint32_t crc = style == ZipStyle::kStreamedWithoutSums ? 0 : crc_of(bytes);
    const std::string sizes = fields<uint32_t>({crc, data.size(), bytes.size()});
    directory += formatted("PK\1\2{}{}{}{}{}{}", fields<uint16_t>({20}), form, sizes,
                           fields<uint16_t>({name.size(), 0, 0, 0, 0}),
                           fields<uint32_t>({0, body.size()}), name);
    body += formatted("PK\3\4{}{}{}{}{}PK\7\10{}", form, fields<uint32_t>({0, 0, 0}),
                      fields<uint16_t>({name.size(), 0}), name, data, sizes);
  }
  return body + directory + "PK\5\6" + fields<uint16_t>({0, 0, members.size(), members.size()}) +
         fields<uint32_t>({directory.size(), body.size()}) + fields<uint16_t>({0});
}

}  // namespace reshard
