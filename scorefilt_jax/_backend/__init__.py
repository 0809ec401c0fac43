"""The only code that knows a device, or a part of JAX that may change."""
