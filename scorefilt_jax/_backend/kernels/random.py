"""JAX's default random numbers inside a kernel, where a key is one 64-bit integer."""

from typing import Any

import jax
import numpy as np

KEY = "key<fry>"

# Threefry-2x32 with 20 rounds. A key's first word is its lower half, as it lies in memory.
PRELUDE = """
__device__ inline unsigned long long swapped(unsigned long long a) { return a << 32 | a >> 32; }
__device__ inline unsigned long long threefry(unsigned long long key, unsigned long long count) {
  const int turns[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  unsigned words[3] = {(unsigned)key, (unsigned)(key >> 32), 0x1BD11BDA};
  words[2] ^= words[0] ^ words[1];
  unsigned a = (count >> 32) + words[0], b = count + words[1];
#pragma unroll
  for (int n = 0; n < 20; ++n) {
    a += b;
    b = (b << turns[n % 8] | b >> (32 - turns[n % 8])) ^ a;
    if (n % 4 == 3) {
      a += words[(n / 4 + 1) % 3];
      b += words[(n / 4 + 2) % 3] + n / 4 + 1;
    }
  }
  return (unsigned long long)b << 32 | a;
}
"""


def translation(name: str, params: dict[str, Any], operands: list[np.ndarray]) -> Any:
    """A formula and its operands for an operation on keys, or ``None`` for any other."""
    if not name.startswith("random_") or not jax.threefry_partitionable.value:
        return None
    if params.keys() - {"shape", "bit_width", "impl", "num_streams", "out_sharding"}:
        return None
    keys, shape = operands[0], params.get("shape", ())
    counts = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    each = keys.reshape(keys.shape + (1,) * len(shape)), counts
    match name, params.get("bit_width"):
        case "random_wrap", _:
            return "({T}){1} << 32 | {0}", keys[..., 0], keys[..., 1]
        case "random_unwrap", _:
            return "{0} >> {1}", keys[..., None], np.array([0, 32])
        case "random_fold_in", _:
            return "threefry({0}, {1})", *operands
        case "random_split", _:
            return "threefry({0}, {1})", *each
        case "random_bits", 64:
            return "swapped(threefry({0}, {1}))", *each
        case "random_bits", 32:
            return "threefry({0}, {1}) ^ threefry({0}, {1}) >> 32", *each
    return None
