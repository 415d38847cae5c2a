// The encodings by name, and how many bytes a row of each takes.
#pragma once

#include <string_view>

#include "engine.h"

namespace mtp {

struct EncodingInfo {
  std::string_view name;
  Encoding encoding;
  int block_weights, block_bytes;
  int grid_bytes = 0;  // of its codebook, as target/grid_formats.h lays it out
};

inline constexpr EncodingInfo kEncodings[] = {
    {"float32", Encoding::F32, 1, 4},
    {"float16", Encoding::F16, 1, 2},
    {"bfloat16", Encoding::BF16, 1, 2},
    {"affine2", Encoding::Affine2, 32, 8},
    {"affine3", Encoding::Affine3, 32, 12},
    {"affine4", Encoding::Affine4, 32, 16},
    {"affine5", Encoding::Affine5, 32, 20},
    {"affine6", Encoding::Affine6, 32, 24},
    {"affine8", Encoding::Affine8, 32, 32},
    {"Q4_0", Encoding::Q4_0, 32, 18},
    {"Q8_0", Encoding::Q8_0, 32, 34},
    {"Q4_K", Encoding::Q4_K, 256, 144},
    {"Q5_K", Encoding::Q5_K, 256, 176},
    {"Q6_K", Encoding::Q6_K, 256, 210},
    {"IQ4_XS", Encoding::IQ4_XS, 256, 136},
    {"Q4_1", Encoding::Q4_1, 32, 20},
    {"Q5_0", Encoding::Q5_0, 32, 22},
    {"Q5_1", Encoding::Q5_1, 32, 24},
    {"IQ4_NL", Encoding::IQ4_NL, 32, 18},
    {"MXFP4", Encoding::MXFP4, 32, 17},
    {"Q2_K", Encoding::Q2_K, 256, 84},
    {"Q3_K", Encoding::Q3_K, 256, 110},
    {"IQ2_XXS", Encoding::IQ2_XXS, 256, 66, 528},
    {"IQ2_XS", Encoding::IQ2_XS, 256, 74, 1040},
    {"IQ2_S", Encoding::IQ2_S, 256, 82, 2064},
    {"IQ3_XXS", Encoding::IQ3_XXS, 256, 98, 528},
    {"IQ3_S", Encoding::IQ3_S, 256, 110, 1040},
};

inline const EncodingInfo& encoding_named(std::string_view name) {
  for (const EncodingInfo& info : kEncodings) {
    if (info.name == name) return info;
  }
  throw std::invalid_argument("no kernel for this encoding");
}

inline Encoding float_type_named(std::string_view name) {
  const Encoding type = encoding_named(name).encoding;
  require(is_float(type), "expected float32, float16 or bfloat16");
  return type;
}

inline bool is_affine(Encoding encoding) { return encoding >= Encoding::Affine2 && encoding <= Encoding::Affine8; }

}  // namespace mtp
