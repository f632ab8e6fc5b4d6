// Writes the opcodes of a pickle in protocol 2.
#pragma once

#include <utility>

#include "containers/binary.h"
#include "containers/pickle/opcodes.h"

namespace reshard {

class PickleWriter {
 public:
  PickleWriter() { emit<uint8_t>(Opcode::kProto, 2); }

  template <typename... Opcodes>
  void emit(Opcode opcode, Opcodes... more)
    requires(std::same_as<Opcodes, Opcode> && ...)
  {
    bytes_ += static_cast<char>(opcode);
    (emit(more), ...);
  }
  template <typename Operand>
  void emit(Opcode opcode, std::integral auto operand) {
    emit(opcode);
    append_field<Operand>(bytes_, operand);
  }

  void integer(int64_t number) {
    if (std::in_range<uint8_t>(number)) return emit<uint8_t>(Opcode::kBinInt1, number);
    if (std::in_range<int32_t>(number)) return emit<int32_t>(Opcode::kBinInt, number);
    emit<uint8_t>(Opcode::kLong1, sizeof number);
    append_field<int64_t>(bytes_, number);
  }
  void big_integer(std::string_view bytes) {
    emit_index(Opcode::kLong1, Opcode::kLong4, bytes.size());
    bytes_ += bytes;
  }
  void string(std::string_view text) {
    emit<uint32_t>(Opcode::kBinUnicode, text.size());
    bytes_ += text;
  }
  /// Neither name may have a line break.
  void global(std::string_view module_name, std::string_view name) {
    emit(Opcode::kGlobal);
    bytes_.append(module_name).append("\n").append(name).append("\n");
  }

  /// Puts the last value into the memo, and returns the index for `recall`.
  size_t memoize() {
    emit_index(Opcode::kBinPut, Opcode::kLongBinPut, memo_size_);
    return memo_size_++;
  }
  void recall(size_t index) { emit_index(Opcode::kBinGet, Opcode::kLongBinGet, index); }

  std::string finish() && {
    emit(Opcode::kStop);
    return std::move(bytes_);
  }

 private:
  void emit_index(Opcode small, Opcode large, size_t index) {
    index <= UINT8_MAX ? emit<uint8_t>(small, index) : emit<uint32_t>(large, index);
  }

  std::string bytes_;
  size_t memo_size_ = 0;
};

}  // namespace reshard
