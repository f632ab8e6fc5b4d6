// A new release of a framework announces a new layout of its optimizer with a new key. State that
// is saved beside such a key can be copied as it is, but must not be joined or cut anew.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Whether the value of an unknown key could describe a layout. A value that is None, empty or
/// false describes nothing, and a float cannot be a position or a size.
bool could_describe_layout(Value value);

/// The error that refuses a file for an unknown key. The caller adds the hint.
Error unknown_key_error(std::string_view file, std::string_view key);

/// Makes a parameter's master copy and its slots throw `problem` when they are read.
void make_state_unreadable(Parameter& parameter, const Error& problem);

}  // namespace reshard
