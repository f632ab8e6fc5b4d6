#include "base/error.h"

#include "base/text.h"

namespace reshard {
namespace {

template <typename T>
Error with_part(Error::Parts parts, T Error::Parts::* part, T value) {
  parts.*part = std::move(value);
  return Error(std::move(parts));
}

}  // namespace

struct Error::State {
  Parts parts;
  std::string message;
  std::vector<std::string> details;
  std::string hint;
  std::string text;
};

Error::Error(ErrorKind kind, Message message) : Error(Parts{kind, std::move(message)}) {}

Error::Error(Parts parts, Speller speller) {
  constexpr size_t kMostShown = 100;
  State state{.message = parts.message.spelled(speller), .hint = parts.hint.spelled(speller)};
  state.text = printable(state.message);
  for (const Message& detail : parts.details) {
    state.details.push_back(detail.spelled(speller));
    if (state.details.size() <= kMostShown) state.text += "\n  " + printable(state.details.back());
  }
  if (state.details.size() > kMostShown)
    state.text += formatted("\n  and {} more", state.details.size() - kMostShown);
  if (!state.hint.empty()) state.text += "\nhint: " + printable(state.hint);
  state.parts = std::move(parts);
  state_ = std::make_shared<const State>(std::move(state));
}

const Error::Parts& Error::parts() const { return state_->parts; }
const std::string& Error::message() const { return state_->message; }
const std::vector<std::string>& Error::details() const { return state_->details; }
const std::string& Error::hint() const { return state_->hint; }
const char* Error::what() const noexcept { return state_->text.c_str(); }

Error Error::with_hint(Message hint) const {
  return with_part(parts(), &Parts::hint, std::move(hint));
}

Error Error::with_details(const std::vector<std::string>& details) const {
  return with_choices({details.begin(), details.end()});
}

Error Error::with_choices(std::vector<Message> choices) const {
  return with_part(parts(), &Parts::details, std::move(choices));
}

Error Error::with_tensor(std::string name) const {
  return with_part(parts(), &Parts::tensor, std::move(name));
}

Error Error::with_cause(Cause cause) const {
  return with_part(parts(), &Parts::cause, cause).with_hint(hint_for(cause));
}

std::vector<Option> Error::options() const {
  Message whole = parts().message;
  for (const Message& detail : parts().details) whole += detail;
  return (whole + parts().hint).options();
}

Error make_error(ErrorKind kind, Message text, fmt::string_view format, fmt::format_args first) {
  Error::Parts parts{kind, std::move(text)};
  if (std::string_view(format.data(), format.size()).starts_with("{}: ")) {
    const std::string place = formatted_from("{}", first);
    parts.file = place.substr(0, place.find(": "));
  }
  return Error(std::move(parts));
}

Error Malformed::in(std::string_view file) const {
  return damaged("{}: {}", file, what()).with_cause(cause_);
}

Message hint_for(Cause cause) {
  switch (cause) {
    case Cause::kChecksum: return "the file is corrupt: copy or download it again";
    case Cause::kInterruptedSave: return "the save or the copy may have been interrupted";
    case Cause::kMixedSaves: return "the folder may mix files of different saves";
    case Cause::kUnreadableTensor: return message("leave it out with {}", option::kExclude);
    case Cause::kUnreadableOptimizer:
    case Cause::kMastersDiffer:
      return message("the weights can still be read: pass {}, or {} to convert",
                     option::kPart("model"), option::kOptimizer(false));
    case Cause::kNoWeights:
      return message("if it holds an optimizer's state, pass {}", option::kPart("optimizer"));
    default: return {};
  }
}

}  // namespace reshard
