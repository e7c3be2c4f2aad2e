#pragma once

#include <array>

#include "nybble/format.hpp"

namespace nybble {

using CodeTable = std::array<float, kCodeTableSize>;

/// NormalFloat-4, as bitsandbytes writes it into its files.
inline constexpr CodeTable kNf4Table = {
    -1.0F,          -0.6961928010F, -0.5250730515F,  -0.3949174881F,
    -0.2844413817F, -0.1847734302F, -0.09105003625F, 0.0F,
    0.07958029956F, 0.1609302014F,  0.2461123019F,   0.3379152417F,
    0.4407098293F,  0.5626170039F,  0.7229568362F,   1.0F};

/// The values of GGUF's IQ4_NL and IQ4_XS.
inline constexpr CodeTable kIq4Table = {-127, -104, -83, -65, -49, -35, -22, -10,
                                        1,    13,   25,  38,  53,  69,  89,  113};

}  // namespace nybble
