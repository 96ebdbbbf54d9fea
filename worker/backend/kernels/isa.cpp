// Compiled once for each instruction set, with its flags and with ISA as its name.
#include "tiles/attention.h"
#include "tiles/product.h"

namespace paceline {

const InstructionSet ISA = {product_kernel, attend, visible};

}  // namespace paceline
