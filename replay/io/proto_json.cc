#include "replay/io/proto_json.h"

#include <google/protobuf/descriptor.h>

#include <cstdint>
#include <cstdlib>
#include <map>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "replay/io/json.h"

namespace kvtide::replay {
namespace {

using Field = google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using nlohmann::ordered_json;

ordered_json Write(const Message& message);

ordered_json WriteSingle(const Message& message, const Field* field) {
  const auto& access = *message.GetReflection();
  // To reflection, an optional field is the only member of a oneof.
  if (field->containing_oneof() && !access.HasField(message, field)) {
    return nullptr;
  }
  switch (field->cpp_type()) {
    case Field::CPPTYPE_BOOL:
      return access.GetBool(message, field);
    case Field::CPPTYPE_INT32:
      return access.GetInt32(message, field);
    case Field::CPPTYPE_INT64:
      return access.GetInt64(message, field);
    case Field::CPPTYPE_UINT64:
      return access.GetUInt64(message, field);
    case Field::CPPTYPE_DOUBLE:
      return access.GetDouble(message, field);
    case Field::CPPTYPE_STRING:
      return access.GetString(message, field);
    case Field::CPPTYPE_MESSAGE:
      return Write(access.GetMessage(message, field));
    case Field::CPPTYPE_ENUM: {
      const std::string name(access.GetEnum(message, field)->name());
      return absl::AsciiStrToLower(name.substr(name.find('_') + 1));
    }
    default:
      std::abort();  // No message of ours has another type.
  }
}

ordered_json WriteRepeated(const Message& message, const Field* field) {
  const auto& access = *message.GetReflection();
  ordered_json items = ordered_json::array();
  for (int i = 0; i < access.FieldSize(message, field); ++i) {
    items.push_back(
        field->cpp_type() == Field::CPPTYPE_STRING
            ? ordered_json(access.GetRepeatedString(message, field, i))
            : Write(access.GetRepeatedMessage(message, field, i)));
  }
  if (!field->is_map()) return items;
  std::map<std::string, ordered_json> sorted;
  for (const ordered_json& entry : items) sorted[entry["key"]] = entry["value"];
  return sorted;
}

ordered_json Write(const Message& message) {
  ordered_json object = ordered_json::object();
  const auto& type = *message.GetDescriptor();
  for (int i = 0; i < type.field_count(); ++i) {
    const Field* field = type.field(i);
    object[field->name()] = field->is_repeated() ? WriteRepeated(message, field)
                                                 : WriteSingle(message, field);
  }
  return object;
}

absl::Status MustBe(const std::string& path, const Json& value,
                    absl::string_view expected) {
  return absl::InvalidArgumentError(
      absl::StrCat(path.empty() ? "the document" : path, " is ", Excerpt(value),
                   ", but must be ", expected));
}

absl::Status Read(const Json& object, const std::string& path,
                  Message& message);

absl::Status ReadField(const Json& value, const std::string& path,
                       const Field* field, Message& message) {
  const auto& access = *message.GetReflection();
  if (field->is_repeated()) {
    if (!value.is_array()) return MustBe(path, value, "a list");
    for (size_t i = 0; i < value.size(); ++i) {
      KVTIDE_RETURN_IF_ERROR(Read(value[i], absl::StrCat(path, "[", i, "]"),
                                  *access.AddMessage(&message, field)));
    }
    return absl::OkStatus();
  }
  switch (field->cpp_type()) {
    case Field::CPPTYPE_BOOL:
      if (!value.is_boolean()) return MustBe(path, value, "true or false");
      access.SetBool(&message, field, value);
      break;
    case Field::CPPTYPE_INT64:
      if (!value.is_number_integer() ||
          (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX)) {
        return MustBe(path, value, "a whole number of 64 bits");
      }
      access.SetInt64(&message, field, value);
      break;
    case Field::CPPTYPE_UINT64:
      if (!value.is_number_unsigned()) {
        return MustBe(path, value, "a whole number from 0 to 2^64 - 1");
      }
      access.SetUInt64(&message, field, value);
      break;
    case Field::CPPTYPE_DOUBLE: {
      if (!value.is_number()) return MustBe(path, value, "a number");
      // The parser reads "-0" as a signed integer, and "0" as an unsigned one.
      const bool minus_zero =
          value.type() == Json::value_t::number_integer && value == 0;
      access.SetDouble(&message, field,
                       minus_zero ? -0.0 : value.get<double>());
      break;
    }
    case Field::CPPTYPE_STRING:
      if (!value.is_string()) return MustBe(path, value, "a string");
      access.SetString(&message, field, value.get<std::string>());
      break;
    default:
      return Read(value, path, *access.MutableMessage(&message, field));
  }
  return absl::OkStatus();
}

absl::Status Read(const Json& object, const std::string& path,
                  Message& message) {
  if (object.is_null()) return absl::OkStatus();
  if (!object.is_object()) return MustBe(path, object, "an object");
  for (const auto& [name, value] : object.items()) {
    const Field* field = message.GetDescriptor()->FindFieldByName(name);
    if (field == nullptr || value.is_null()) continue;
    KVTIDE_RETURN_IF_ERROR(
        ReadField(value, absl::StrCat(path, path.empty() ? "" : ".", name),
                  field, message));
  }
  return absl::OkStatus();
}

}  // namespace

std::string ToJson(const Message& message, JsonStyle style) {
  return Write(message).dump(style == JsonStyle::kIndented ? 2 : -1, ' ', false,
                             Json::error_handler_t::replace) +
         "\n";
}

absl::Status FromJson(const Json& object, Message& message) {
  return Read(object, "", message);
}

}  // namespace kvtide::replay
