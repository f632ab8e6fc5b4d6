#pragma once

/// Marks what the shared library exports.
#define RESHARD_API __attribute__((visibility("default")))
