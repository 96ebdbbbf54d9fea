// Compiled once for each instruction set, with its flags and with ISA as its name.
#include "tiles/attention.h"
#include "tiles/half_product.h"
#include "tiles/product.h"

namespace paceline {

const InstructionSet ISA = {product_kernel, attend, visible, round_row<float>, multiply_halves};

}  // namespace paceline
